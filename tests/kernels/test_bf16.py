"""The kernels that take bf16 as it is, against the plain operator in fp64 on the same rounded inputs."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from nightloop.models.modules.attention import attend, attend_with
from nightloop.models.modules.mlp import mlp_hidden
from nightloop.models.modules.parts import activation
from nightloop.models.modules.rope import rotate_halves, rotate_neighbours
from tests.kernels.checks import ACTS, FEW, LENGTHS, WIDTHS, is_real, kernels_behind, random, results

pytestmark = pytest.mark.usefixtures("every_build")
ONE_ROUNDING = 2**-8


def autocast():
    return torch.autocast("cpu", torch.bfloat16)


def check(operator, *arguments, roundings):
    """Each result may be off by so many roundings, as a share of its norm."""
    arguments = [x.bfloat16() if is_real(x) else x for x in arguments]
    with autocast():
        fast = results(operator, arguments, torch.bfloat16)
        threaded = results(operator, arguments, torch.bfloat16, threads=3)
    plain = results(operator.__wrapped__, arguments, torch.float64)

    assert any(kernels_behind(fast[0].grad_fn))
    for ours, expected, on_threads in zip(fast, plain, threaded, strict=True):
        assert ours.dtype == torch.bfloat16
        assert (ours - expected).norm() <= roundings * ONE_ROUNDING * max(1, expected.norm())
        assert torch.equal(on_threads, ours)


@settings(max_examples=30)
@given(FEW, FEW, st.integers(8, 140), st.sampled_from([0, 1, 131]), WIDTHS, WIDTHS, st.sampled_from([0, 7, 32, 100]))
@example(1, 2, 99, 31, 131, 257, 0)  # heads wider than one block of a product, and odd
def test_attention(groups, group, queries, cached, width, value_width, window):
    heads = groups * group
    keys = queries + cached
    q, k, v = random((2, heads, queries, width), (2, groups, keys, width), (2, groups, keys, value_width))
    check(attend, q, k, v, window, roundings=3)

    chosen = torch.rand(2, heads, queries, cached) < 0.2
    check(attend_with, q, k, v, window, chosen, roundings=3)


def test_attention_with_slopes_and_sinks_whose_own_gradients_are_fp32():
    q, k, v, slopes, sinks = random(*[(2, 3, 90, 32)] * 3, (3,), (3,))
    arguments = [q.bfloat16(), k.bfloat16(), v.bfloat16(), 0, None, slopes.abs() / 10, sinks]
    with autocast():
        fast = results(attend_with, arguments, torch.float32)
    plain = results(attend_with.__wrapped__, arguments, torch.float64)

    for ours, expected in zip(fast, plain, strict=True):
        assert (ours - expected).norm() <= 8 * ONE_ROUNDING * expected.norm()


def test_later_tokens_change_not_one_bit():
    q, k, v = random(*[(2, 2, 100, 16)] * 3)
    other = [torch.cat([x[:, :, :45], 100 * x[:, :, 45:]], dim=2) for x in (q, k, v)]
    with autocast():
        assert torch.equal(attend(q, k, v)[:, :, :45], attend(*other)[:, :, :45])


@settings(max_examples=15)
@given(LENGTHS, st.integers(1, 40), st.integers(0, 5), st.integers(0, 500))
def test_the_rotations(length, pairs, rest, start):
    [x] = random((2, 3, length, 2 * pairs + rest))
    check(rotate_halves, x, start, 2 * pairs, 1e4, roundings=1.5)
    check(rotate_neighbours, x, -start, 2 * pairs, 50.0, -2, roundings=1.5)


@settings(max_examples=25)
@given(st.integers(1, 9000), ACTS, st.booleans(), st.sampled_from([0, 0.5]), st.sampled_from([1, 5, 200]))
def test_the_gate(count, act, gated, clamp, scale):
    up, gate = random((count,), (count,))
    check(mlp_hidden, scale * up, scale * gate if gated else None, act, clamp, roundings=2)


def test_rounding_is_torchs_for_every_bf16():
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    every = every[~(every.abs() < 1e-18)]  # whose squares may be flushed to zero
    with autocast():
        squares = mlp_hidden(every, None, activation("relu2"))
    torch.testing.assert_close(squares, every.float().relu().square().bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("narrow", ["up", "gate"])
def test_a_gate_of_mixed_precisions_gives_fp32(narrow):
    up, gate = random((100,), (100,))
    inputs = {"up": up, "gate": gate}
    inputs[narrow] = inputs[narrow].bfloat16()
    with autocast():
        hidden = mlp_hidden(inputs["up"], inputs["gate"], activation("silu"))
    torch.testing.assert_close(hidden, inputs["up"].float() * torch.nn.functional.silu(inputs["gate"].float()))


def test_a_nan_is_never_swallowed():
    x = torch.ones(1, 1, 20, 16, dtype=torch.bfloat16)
    broken = x.clone()
    broken[0, 0, 3, 3] = torch.nan
    with autocast():
        outputs = [attend(broken, x, x), attend(x, broken, x), attend(x, x, broken), rotate_halves(broken, 0, 16, 1e4)]
        outputs.append(mlp_hidden(x, broken, activation("silu")))
    assert all(output.isnan().any() for output in outputs)
