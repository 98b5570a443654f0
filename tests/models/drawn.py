"""Random legal settings, small enough to run, and models whose weights hide nothing."""

import torch
from hypothesis import assume
from hypothesis import strategies as st

from nightloop.models.compiler import build
from nightloop.models.fields import SettingError
from nightloop.models.parse import parse
from nightloop.models.specs.frame import LM_HEAD, NORM, ROOT


def redrawn(setting, seed=0, std=0.1):
    """In fp64 and with every parameter random: maps that start at zero would hide any fault behind them."""
    torch.manual_seed(seed)
    model = build(setting).double().eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(mean=float("norm.weight" in name), std=std)
    return model


def some(required=None, **optional):
    return st.fixed_dictionaries(
        {key: st.sampled_from(values) for key, values in (required or {}).items()},
        optional={key: st.sampled_from(values) for key, values in optional.items()},
    )


def item(kind, required=None, **optional):
    return some({"type": [kind], **(required or {})}, norm=NORM.domain, **optional)


FLAG = [False, True]
A_ITEMS = item(
    "attention",
    {"n_heads": [2, 4]},
    n_kv_heads=[1, 2],
    head_dim=[4, 8],
    window=[1, 3, 8],
    rope_dim=[0, 2, 4],
    qk_norm=FLAG,
    bias=FLAG,
)
M_ITEMS = item("mlp", {"hidden_dim": [8, 24]}, gated=FLAG, bias=FLAG)


@st.composite
def layer_loops(draw):
    depth = draw(st.integers(1, 4))
    layers = st.lists(st.integers(1, depth), min_size=1, unique=True)
    loop = {"iteration": depth, "body": []} | draw(some(norm=NORM.domain, share_weights=FLAG))
    for items, resource in ((A_ITEMS, "attn_weights"), (M_ITEMS, "mlp_weights")):
        loop["body"].append(draw(items))
        replaced = draw(st.just([]) | layers)
        if replaced:
            loop["body"].append(draw(items) | {"layers": replaced})
        alike = [layer for layer in range(1, depth + 1) if layer not in replaced][::2]
        if len(alike) > 1 and not loop.get("share_weights") and draw(st.booleans()):
            loop.setdefault("share", {})[resource] = [alike]
    return {"layer_loop": loop}


TIME_LOOPS = st.lists(item("elman", bias=FLAG), min_size=1, max_size=2).map(lambda body: {"time_loop": {"body": body}})


@st.composite
def documents(draw):
    domains = {name: ROOT[name].domain for name in ("act", "positions", "embed_norm")}
    root = {"vocab_size": 37, "d_model": 16} | draw(some(norm=NORM.domain, **domains))
    loops = draw(st.lists(st.one_of(layer_loops(), layer_loops(), TIME_LOOPS), min_size=1, max_size=3))
    head = draw(some(**{name: field.domain for name, field in LM_HEAD.items()}))
    document = root | {"forward": [*loops, {"lm_head": head}]}
    try:
        parse(document)
    except SettingError:
        assume(False)
    return document
