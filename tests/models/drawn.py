"""Random legal settings, small enough to run, and models whose weights hide nothing."""

from contextlib import suppress

import torch
from hypothesis import assume
from hypothesis import strategies as st

from nightloop.models.compiler import build
from nightloop.models.fields import SettingError
from nightloop.models.modules.brain import Brain
from nightloop.models.parse import parse
from nightloop.models.sharing import SLOT_OF
from nightloop.models.specs.frame import LM_HEAD, NORM, ROOT
from nightloop.training.diagnostics.inspection import modules_of
from tests.support import ATTENTION, MLP, SMALL_BRAIN, graph_for


def redrawn(setting, seed=0, std=0.1):
    """In fp64 and with every parameter random: maps that start at zero would hide any fault behind them."""
    torch.manual_seed(seed)
    model = build(setting, graph_for(setting)).double().eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(mean=float(name.endswith(("norm.weight", "gains", "keep"))), std=std)
            if name.endswith("gtp_gamma"):  # below its floor it has no effect
                parameter.abs_()
        for brain in modules_of(model, Brain):
            if not brain.normalise:  # three small maps in a row would leave every cell below its threshold
                brain.down.weight /= 2 * std**3 * brain.down.weight.numel() ** 0.5
        for name, buffer in model.named_buffers():
            if name.endswith("choice_bias"):
                buffer.normal_(std=std)
    return model


def some(required=None, **optional):
    return st.fixed_dictionaries(
        {key: st.sampled_from(values) for key, values in (required or {}).items()},
        optional={key: st.sampled_from(values) for key, values in optional.items()},
    )


def item(kind, required=None, **optional):
    return some({"type": [kind], **(required or {})}, norm=NORM.domain, **optional)


FLAG = [False, True]
V4 = {"n_heads": [2, 4], "window": [3, 5], "rope_dim": [2, 4], "q_rank": [8], "out_rank": [4]}
A_ITEMS = st.one_of(
    item(
        "attention",
        {"n_heads": [2, 4]},
        n_kv_heads=[1, 2],
        head_dim=[4, 8],
        window=[1, 3, 8],
        rope_dim=[0, 2, 4],
        qk_norm=FLAG,
        bias=FLAG,
        xsa=FLAG,
        output_gate=FLAG,
        value_embedding=FLAG,
    ),
    item("mla", {"n_heads": [1, 2], "kv_rank": [6], "rope_dim": [4]}, value_dim=[3], q_rank=[5], rotate=FLAG),
    item("kda", {"n_heads": [1, 2]}, head_dim=[4], conv=[1, 2]),
    item("mamba", {"state_dim": [1, 4]}, expand=[1], conv=[1, 2], step_rank=[2]),
    item("sliding_attention", V4, out_groups=[1]),
    item("hca", V4 | {"rate": [2, 4]}),
    item("csa", V4 | {"rate": [2, 4], "top_k": [1, 2], "index_dim": [4]}, index_heads=[1, 2]),
    item("mt_attention", {"n_heads": [1, 4]}, n_kv_heads=[1], window=[3], polarity=["low_rank"]),
)
M_ITEMS = item("mlp", {"hidden_dim": [8, 24]}, gated=FLAG, bias=FLAG) | item(
    "moe",
    {"n_experts": [4], "top_k": [[1, 0], [2, 0], [3, 1], [4, 2]], "hidden_dim": [8]},
    gated=FLAG,
    router=["sigmoid", "sqrt_softplus"],
    scale=[1.5],
    hashed=FLAG,
    balance=["bias"],
)
M_ITEMS |= item("mt_lnn", {"protofilaments": [1, 3], "map_hidden_dim": [8]}, time_scales=[1, 2], gtp_period=[5])
M_ITEMS |= item("mushroom_body", {"sparsity": [0.2]}, copies=[2], wiring=["shuffled"], neuron=["rate"])
BRAIN = {
    "neuron": ["rate", "integrating"],
    "normalise": [False],
    "view": ["spike", "rate"],
    "wiring": ["shuffled", "none"],
    "input_ports": ["random"],
    "firing": [2],
    "orthogonality": [1],
}
WORKSPACES = some({"ratio": [2]}, n_heads=[1], window=[4])
OPERATIONS = st.one_of(
    st.fixed_dictionaries({"workspace": WORKSPACES}),
    st.fixed_dictionaries({"coherence": some(n_heads=[1], sparsity=[0, 0.5], window=[6])}),
    st.fixed_dictionaries({"connectome": some({"rank": [16]}, sweeps=[2], **BRAIN)}),
)
MEMORIES = some({"recall": [2], "memory_rows": [1, 50]}, memory_slots=[3], memory_orders=[[1, 2]])
RESIDUALS = [
    "parallel",
    "dual_stream",
    {"type": "mhc", "streams": 2, "sinkhorn_iters": 3},
    "attnres",
    "embed_mix",
    {"type": "attnres", "block_size": 3},
]


@st.composite
def layer_loops(draw):
    """Grown one feature at a time. A feature that would make the loop illegal is left out."""
    depth = draw(st.integers(1, 4))
    loop = {"iteration": depth, "body": [ATTENTION, MLP]}

    def add(**changes):
        with suppress(SettingError):
            parse({"d_model": 16, "forward": [{"layer_loop": loop | changes}, {"lm_head": {}}]})
            loop.update(changes)

    def layers(least, most=depth):
        return draw(st.lists(st.integers(1, most), min_size=min(least, most), unique=True).map(sorted))

    def now_and_then():
        return draw(st.integers(0, 2)) == 2

    add(residual=draw(st.sampled_from(["standard", "standard", *RESIDUALS])))
    add(body=[draw(A_ITEMS), MLP])
    add(body=[loop["body"][0], draw(M_ITEMS)])
    if now_and_then():
        add(body=loop["body"][:1])
    if now_and_then():
        add(body=[*loop["body"], draw(M_ITEMS) | {"layers": layers(1)}])
    if now_and_then():
        add(body=[loop["body"][0], draw(A_ITEMS) | {"layers": layers(1)}, *loop["body"][1:]])
    add(**draw(some(norm=NORM.domain, share_weights=FLAG)))
    if now_and_then():
        add(execution=draw(st.permutations([*range(1, depth + 1), *layers(1)])))
        add(repeat_untie=[draw(st.sampled_from(["mlp.down", "moe.up", f"{loop['body'][0]['type']}.out"]))])
    for resource in SLOT_OF:
        if draw(st.booleans()):
            add(share=loop.get("share", {}) | {resource: [layers(2)]})
    if now_and_then():
        fields = draw(some({"buckets": [7]}, ngram=[[2], [4, 2]], heads=[1], gate=["none"]))
        add(**{"over-encoding": fields | {"layers": layers(1, most=2 * depth)}})
    if now_and_then() and now_and_then():
        add(workspace=draw(WORKSPACES))
    if now_and_then() and now_and_then():
        add(brain=draw(some({"rank": [4], "chunk": [3, 8]}, output_ports=["real"], **BRAIN)))
    return {"layer_loop": loop}


CELLS = item("elman", bias=FLAG) | item("mlp", {"hidden_dim": [8]}, gated=FLAG)
TIME_LOOPS = st.lists(CELLS, min_size=1, max_size=2).map(lambda body: {"time_loop": {"body": body}})


@st.composite
def documents(draw):
    domains = {name: ROOT[name].domain for name in ("act", "positions", "embed_norm", "smear")}
    root = {"vocab_size": 37, "d_model": 16, **SMALL_BRAIN} | draw(some(norm=NORM.domain, dropout=[0.1], **domains))
    root |= draw(st.just({}) | some({"bigram_buckets": [11]}, bigram_dim=[4, 16]))
    root |= draw(st.just({}) | some({"recall": [1, 3]}, recall_orders=[[1, 8]]) | MEMORIES)
    loops = draw(st.lists(layer_loops(), min_size=1, max_size=2))
    for _ in range(draw(st.sampled_from([0, 0, 0, 1, 2]))):
        loops.insert(draw(st.integers(0, len(loops))), draw(TIME_LOOPS | OPERATIONS))
    head = draw(some(**{name: field.domain for name, field in LM_HEAD.items()}))
    document = root | {"forward": [*loops, {"lm_head": head}]}
    try:
        parse(document)
    except SettingError:
        assume(False)
    return document
