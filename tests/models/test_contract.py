"""What every model must do, whatever it is made of."""

from contextlib import nullcontext

import pytest
import torch
from hypothesis import given, settings

from nightloop.config.recipe import Recipe
from nightloop.models.anchors import ANCHORS
from nightloop.models.compiler import build
from nightloop.models.files import load
from nightloop.models.modules import synapses
from nightloop.models.modules.moe import routed_experts
from nightloop.models.modules.parts import blend
from nightloop.models.parse import parse
from nightloop.models.size import size
from nightloop.models.specs import MECHANISMS
from nightloop.training.device import Hardware
from nightloop.training.learner import LocalLearner
from nightloop.training.optimizer import make_optimizers
from tests.models.drawn import documents, redrawn
from tests.support import ATTENTION, MLP, MOE, graph_for, stack

pytestmark = pytest.mark.slow


def same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-9, rtol=1e-7)


def check_contract(setting, length, cuts):
    model = redrawn(setting)
    vocab_size = setting.root["vocab_size"]
    ids = torch.randint(vocab_size, (2, length))
    if setting.root["recall"]:  # give it something to find: a text that repeats itself, and was trained on
        ids = ids[:, : length // 6].repeat(1, 7)[:, :length]
        model.train()(ids, auxiliary=[])
        model.eval()
    auxiliary = []
    logits = model(ids, auxiliary=auxiliary)
    assert logits.shape == (2, length, vocab_size)
    assert sum(parameter.numel() for parameter in model.parameters()) == size(setting, length).parameters

    sum(auxiliary, (logits * torch.randn_like(logits)).sum()).backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert [name for name, gradient in gradients.items() if gradient is None or not gradient.isfinite().all()] == []

    with torch.no_grad():
        same(model(ids[1:]), logits[1:])  # no dependence on batch neighbours
        same(model(ids, last=3), logits[:, -3:])
        for cut in cuts:
            other_future = torch.cat([ids[:1, :cut], (ids[:1, cut:] + 1) % vocab_size], dim=1)
            changed = model(other_future)
            same(changed[:, :cut], logits[:1, :cut])
            assert not torch.allclose(changed[:, cut], logits[:1, cut])
            same(model(ids[:1, :cut]), logits[:1, :cut])

        pieces = []
        state = None
        for piece in ids.tensor_split(sorted({*cuts, *range(1, 10)}), dim=1):  # single tokens, then ragged chunks
            model.decode(piece.flip(0), state)  # a state can be used twice
            piece_logits, state = model.decode(piece, state)
            pieces.append(piece_logits)
        same(torch.cat(pieces, dim=1), logits)
    return gradients


@pytest.mark.parametrize("name", ANCHORS)
def test_anchor(name):
    gradients = check_contract(load(ANCHORS[name].path), length=140, cuts=[1, 31, 32, 33, 128, 129])
    # A key's bias shifts all of a query's scores alike, unless RoPE turns it.
    assert [name for name, gradient in gradients.items() if gradient.abs().max() < 1e-12 and "k.bias" not in name] == []


@pytest.mark.parametrize("name", MECHANISMS)
def test_the_anchors_use_every_mechanism(name):
    assert any(f'"{name}"' in anchor.path.read_text() for anchor in ANCHORS.values())


CSA = {"type": "csa", "n_heads": 2, "window": 3, "top_k": 2}


@pytest.mark.parametrize(
    ("body", "loop"),
    [
        (
            [ATTENTION | {"xsa": True, "n_kv_heads": 1, "window": 5}],
            {"share": {"kv": [[1, 2]], "attn_weights": [[2, 3, 4]]}},
        ),
        ([{"type": "mla", "n_heads": 2}], {"share": {"kv": [[1, 3]]}, "share_weights": True}),
        ([CSA, {"type": "hca", "n_heads": 2, "window": 3, "rate": 4, "layers": 4}], {"share": {"kv": [[1, 4]]}}),
        (
            [CSA],
            {
                "share": {"index_k": [[1, 2]], "topk": [[2, 3]], "compressed_kv": [[2, 4]]},
                "execution": [1, 2, 1, 3, 4, 2],
            },
        ),
        ([ATTENTION], {"residual": "dual_stream"}),
        ([ATTENTION], {"residual": "parallel", "over-encoding": {"layers": [1, 7], "buckets": 5}}),
    ],
)
def test_what_no_anchor_has(body, loop):
    gradients = check_contract(parse(stack(*body, MLP, depth=4, loop=loop)), length=37, cuts=[1, 3, 4, 5, 16, 17])
    assert [name for name, gradient in gradients.items() if gradient.abs().max() < 1e-12] == []


@pytest.mark.parametrize("window", [0, 200])
def test_long_sequences_take_the_fused_kernel_and_agree(window):
    check_contract(parse(stack(ATTENTION | {"n_kv_heads": 1, "window": window}, MLP)), length=1100, cuts=[1000, 1050])


@pytest.mark.parametrize("name", ANCHORS)
def test_mixed_precision_trains_and_decodes(name):
    model = redrawn(load(ANCHORS[name].path), std=0.03).float()
    ids = torch.randint(1024, (1, 40))
    auxiliary = []
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(ids, auxiliary=auxiliary)
        decoded, _ = model.decode(ids[:, 25:], model.decode(ids[:, :25])[1])
    sum(auxiliary, logits.float().square().mean()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    bound = 0.15 if name in ("fly-hybrid", "fly-spiking") else 0.05  # their flipped spikes reach every later token
    for rounded, exact in [(logits, model(ids)), (decoded, model(ids)[:, 25:])]:
        errors = (rounded - exact).norm(dim=-1) / exact.norm(dim=-1)
        assert errors.median() < bound  # not the largest: rounding flips a few tokens' experts


@settings(max_examples=120)
@given(documents())
def test_random_setting(document):
    check_contract(parse(document), length=21, cuts=[1, 3, 4, 8, 9, 17])


@pytest.mark.parametrize("name", ANCHORS)
def test_a_step_makes_every_tensor_on_the_device_and_reads_none_back(name, monkeypatch):
    """The meta device stands in for a GPU. It holds no values, so whatever would wait for one raises."""
    monkeypatch.setattr(torch, "autocast", lambda *arguments, **options: nullcontext())
    monkeypatch.setattr(synapses, "sparse_product", lambda *edges: lambda x, gain, spikes: x * 2)  # it is not sparse
    setting = load(ANCHORS[name].path)
    model = build(setting, graph_for(setting)).to("meta")
    muon = make_optimizers(model, Recipe(), torch.float32, 1024)[0]  # torch's fused AdamW refuses this device
    learner = LocalLearner(model, [muon], Hardware(torch.device("meta"), torch.float32), 1024)
    learner.step(torch.zeros(1, 18, dtype=torch.long), 8, rate=torch.ones((), device="meta"))  # as in a CUDA graph
    assert any(weight.grad is not None and weight.grad.is_meta for weight in model.parameters())


def test_running_every_expert_as_a_gpu_does_changes_nothing():
    moe = redrawn(parse(stack(ATTENTION, MOE | {"gated": True}))).loops[0].sublayers[1].branch
    tokens = torch.randn(30, 16).double()
    chosen = torch.rand(30, 4).topk(2).indices
    weights = torch.rand(30, 2).double()
    from_all = blend(moe._run_all_experts(tokens, chosen), weights)
    same(from_all, routed_experts(tokens, chosen, weights, *moe._experts()))


def test_learned_positions_refuse_a_longer_input():
    with pytest.raises(ValueError, match="513 tokens do not fit 512"):
        redrawn(load(ANCHORS["gpt2"].path))(torch.zeros(1, 513, dtype=torch.long))
