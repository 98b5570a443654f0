"""The kernels from the logits to the clipped gradients, and the learned mixes, against the plain operators in fp64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from nightloop.kernels.favour import DeferredLogits, deferring
from nightloop.models.modules import recall
from nightloop.models.modules.mixing import add_gated, weighted_sum
from nightloop.models.modules.model import cap_softly
from nightloop.models.modules.smear import blend_with_previous
from nightloop.models.parse import parse
from nightloop.training.device import Hardware
from nightloop.training.learner import LocalLearner
from nightloop.training.optimizer import clip_gradients
from nightloop.training.scoring import cross_entropy
from tests.kernels.checks import FEW, LENGTHS, WIDTHS, check, random, some
from tests.models.drawn import redrawn
from tests.support import ATTENTION, stack

pytestmark = pytest.mark.usefixtures("every_build")

PRECISIONS = st.sampled_from([torch.float32, torch.bfloat16])


def assert_near(ours, expected):
    """To within the rounding of our result's type, measured against the largest entry."""
    tolerance = 8e-3 if ours.dtype == torch.bfloat16 else 2e-5
    assert_close(ours.double(), expected, rtol=0, atol=tolerance * max(expected.abs().max().item(), 0.05))


def with_gradients(values, inputs, pull):
    return [values, *torch.autograd.grad(pull(values), inputs)]


def unevenly(values):
    return (values * torch.arange(values.numel()).view(values.shape).cos()).sum()


@some
@given(FEW, LENGTHS, WIDTHS)
def test_the_mixes(batch, length, width):
    x, y, earlier, shares, weights = random(*[(batch, length, width)] * 2, (batch, 1, width), (width,), (2,))
    check(blend_with_previous, x, earlier, shares)
    check(weighted_sum, x, weights[0], y, weights[1])
    check(weighted_sum, x, None, y, weights[1])


@some
@given(FEW, LENGTHS, FEW, WIDTHS, st.sampled_from([1, 12]))
def test_the_gated_sum(batch, length, heads, width, channels):
    arguments = random(*[(batch, length, heads * width)] * 2, (batch, length, channels), (heads, channels))
    check(add_gated, *arguments)
    inputs = [x.requires_grad_() for x in (arguments[0].bfloat16(), *arguments[1:])]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    with torch.autocast("cpu", torch.bfloat16):
        ours = with_gradients(add_gated(*inputs), inputs, torch.sum)
    for own, expected in zip(ours, with_gradients(add_gated(*exact), exact, torch.sum), strict=True):
        assert_near(own, expected)


@some
@given(FEW, st.integers(1, 150), st.sampled_from([16, 48, 128]), st.sampled_from([1, 16, 29, 49]))
def test_recalls_projections(batch, length, width, narrow):
    x, features, weight, bias = random((batch, length, width), (batch, length, narrow), (narrow, width), (narrow,))
    check(recall.project_normed, 5 * x, weight, bias)

    def add_projected(x, weight):
        return recall.add_projected(x, features, weight)

    add_projected.__wrapped__ = lambda x, weight: recall.add_projected.__wrapped__(x, features, weight)
    check(add_projected, x, weight.T)


@some
@given(LENGTHS, WIDTHS, st.sampled_from([1e-3, 5, 500]), st.sampled_from([1, 15, 1e4]))
def test_the_soft_cap(rows, width, scale, cap):
    check(cap_softly, scale * random((rows, width))[0], cap, tolerance=2e-6)


@some
@given(LENGTHS, st.integers(1, 300), st.sampled_from([torch.mean, unevenly]))
def test_the_cap_and_the_loss_of_bf16_logits(rows, width, pull):
    logits = (5 * random((rows, width))[0]).bfloat16().requires_grad_()
    exact = logits.detach().double().requires_grad_()
    for operator, argument in [(cap_softly, 4), (cross_entropy, torch.randint(width, (rows,)))]:
        with torch.autocast("cpu", torch.bfloat16):
            values = operator(logits, argument)
        expected = with_gradients(operator.__wrapped__(exact, argument), exact, pull)
        assert values.dtype == torch.float32
        assert_near(values, expected[0])
        assert_near(with_gradients(values, logits, pull)[1], expected[1])


def lookups(batch, length, width, count, n_groups):
    followers = torch.randint(-width, width, (batch, length, count)).clamp(min=recall.NO_FOLLOWER)
    groups = torch.randint(n_groups, (count,))
    return followers, groups.sort().values if count % 2 else groups, torch.randint(-3, length + 1, (batch, width))


@some
@given(FEW, LENGTHS, WIDTHS, st.sampled_from([1, 6, 81]), st.sampled_from([1, 2, 19]), PRECISIONS, st.booleans())
def test_the_loss_of_deferred_logits(batch, length, width, count, n_groups, precision, is_mean):
    logits, trust = random((batch, length, width), (batch, length, 2 * n_groups + 1))
    inputs = [(3 * logits).to(precision).requires_grad_(), (trust / 2).requires_grad_()]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    found = lookups(batch, length, width, count, n_groups)
    targets = torch.randint(width, (batch, length))
    with deferring(), torch.autocast("cpu", torch.bfloat16):
        nats = recall.favour_followers(*inputs, *found).cross_entropy(targets)
    plain = F.cross_entropy(recall.favour_followers(*exact, *found).flatten(0, 1), targets.flatten(), reduction="none")
    pull = torch.mean if is_mean or precision == torch.bfloat16 else unevenly
    for ours, expected in zip(with_gradients(nats, inputs, pull), with_gradients(plain, exact, pull), strict=True):
        assert_near(ours, expected)


def deferred(logits, followers):
    groups, first_seen = torch.zeros(1, dtype=torch.long), torch.zeros(1, logits.shape[2], dtype=torch.long)
    with deferring():
        mixed = recall.favour_followers(logits, torch.zeros(1, 1, 3), torch.tensor([[followers]]), groups, first_seen)
    assert type(mixed) is DeferredLogits
    return mixed


def test_deferred_logits_at_the_extremes():
    target = torch.tensor([[1]])
    far_below = torch.tensor([[[0.0, -500]]])
    assert deferred(far_below, [recall.NO_FOLLOWER]).cross_entropy(target).item() == pytest.approx(500)
    assert deferred(far_below, [1]).cross_entropy(target).exp().item() == pytest.approx(2)
    assert deferred(far_below * torch.nan, [1]).cross_entropy(target).isnan()
    assert deferred(far_below, [1]).cross_entropy(target + 1) is None
    damaged = deferred(far_below, [2])
    assert damaged.cross_entropy(target) is None
    with pytest.raises(IndexError, match="damaged"):
        damaged.sum()


def scale_in_place(model, ids, logits):
    logits[..., :5] *= 0.5


def double_the_gradient(model, ids, logits):
    logits.register_hook(lambda gradient: 2 * gradient)


def hand_to_a_kernel(model, ids, logits):
    return weighted_sum(logits.new_ones(logits.shape), None, logits, torch.tensor(0.5))


def assert_learns_as_in_fp64(document, prepare):
    """In fp64 no kernel runs. `prepare` changes a model as an edit of its export might."""
    windows = torch.randint(20, (4, 30), generator=torch.manual_seed(0))
    outcomes = []
    for dtype in (torch.float32, torch.float64):
        model = redrawn(parse(document)).to(dtype)
        prepare(model)
        learner = LocalLearner(model, [], Hardware(torch.device("cpu"), torch.float32), 20, passes=2, clip=0.1)
        learner.step(windows, 17, rate=1)
        outcomes.append([torch.tensor(learner.mean_loss()).double(), *(weight.grad for weight in model.parameters())])
    for ours, expected in zip(*outcomes, strict=True):
        assert_near(ours, expected)


@pytest.mark.parametrize(
    "edit", [lambda *_: None, lambda *call: call[2].tanh(), scale_in_place, double_the_gradient, hand_to_a_kernel]
)
def test_a_model_with_recall_learns_the_same_whatever_is_done_to_its_logits(edit):
    document = stack(vocab_size=20, recall=3, memory_rows=64, head={"soft_cap": 2})
    assert_learns_as_in_fp64(document, lambda model: model.register_forward_hook(edit))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_model_learns_the_same_through_checkpoints(is_reentrant):
    def add_checkpoints(model):
        [loop] = model.loops
        loop.forward = partial(checkpoint, loop.forward, use_reentrant=False)
        model.recall.mix = partial(checkpoint, model.recall.mix, use_reentrant=is_reentrant)

    experts = {"type": "moe", "n_experts": 4, "top_k": [2, 0], "hidden_dim": 8, "balance": "none"}
    document = stack(ATTENTION, experts, depth=1, loop={"residual": "mhc"}, vocab_size=20, recall=3, memory_rows=64)
    assert_learns_as_in_fp64(document, add_checkpoints)


@pytest.mark.parametrize("scale", [0, 1e-4, 1, torch.nan])
def test_clipping_is_torchs(scale):
    outcomes = []
    for clip in (clip_gradients, clip_gradients.__wrapped__):
        weights = [weight.contiguous() for weight in random((300, 130), (1,), (0,), (7,), (5,))]
        for weight in weights[:-1]:
            weight.grad = 1e-4 * weight
        weights[0].grad = scale * weights[0]
        clip(weights[0], weights, 2.0)
        outcomes.append([weight.grad for weight in weights])
    assert_close(*outcomes, rtol=1e-5, atol=0, equal_nan=True)
