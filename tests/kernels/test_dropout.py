"""The dropout kernel's masks, against what independent draws would give."""

import pytest
import torch
from scipy.stats import binomtest

from nightloop.training.tables import drop
from tests.kernels.checks import kernels_behind

pytestmark = pytest.mark.usefixtures("every_build")
SHAPE = (64, 50, 128)


def kept(share, seed):
    torch.manual_seed(seed)
    return drop(torch.ones(SHAPE), share) != 0


def happens_with_chance(events, chance):
    return binomtest(int(events.sum()), events.numel(), chance).pvalue > 1e-4


@pytest.mark.parametrize("share", [0.01, 0.1, 0.4, 0.9])
def test_entries_are_kept_by_chance_whatever_their_neighbours_and_the_last_call_did(share):
    first = kept(share, seed=0)
    second = drop(torch.ones(SHAPE), share) != 0
    assert happens_with_chance(first, 1 - share)
    assert happens_with_chance(first & second, (1 - share) ** 2)
    for axis in range(3):
        even, odd = first.unflatten(axis, (-1, 2)).unbind(axis + 1)
        assert happens_with_chance(even & odd, (1 - share) ** 2)


def test_torchs_seed_decides_the_mask_on_any_number_of_threads():
    alone = kept(0.3, seed=1)
    torch.set_num_threads(3)
    try:
        assert torch.equal(kept(0.3, seed=1), alone)
    finally:
        torch.set_num_threads(1)
    assert not torch.equal(kept(0.3, seed=2), alone)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_what_is_kept_is_scaled_up_and_so_is_its_gradient(dtype):
    torch.manual_seed(0)
    x = (1 + torch.rand(70, 131)).to(dtype).T.requires_grad_()
    pull = torch.randn(70, 131).to(dtype).T
    with torch.autocast("cpu", torch.bfloat16):
        y = drop(x, 0.25)
    y.backward(pull)

    assert any(kernels_behind(y.grad_fn))
    torch.testing.assert_close(y, x * (y != 0) / 0.75)
    torch.testing.assert_close(x.grad, pull * (y != 0) / 0.75)


def test_integers_are_refused_as_torch_refuses_them():
    with pytest.raises(RuntimeError, match="Long"):
        drop(torch.arange(6), 0.5)
