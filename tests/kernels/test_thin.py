"""The maps into and out of a brain, against exact products of the same rounded operands."""

import pytest
import torch

from nightloop.kernels import thin

needs_pairs = pytest.mark.skipif(not thin.is_quicker(), reason="it is for AMD's processors with bf16")


def results(operator, x, weight, d_y):
    inputs = [x.clone().requires_grad_(), weight.clone().requires_grad_()]
    with torch.autocast("cpu"):
        y = operator(*inputs)
    return y, *torch.autograd.grad(y, inputs, d_y.to(y.dtype))


@needs_pairs
@pytest.mark.parametrize("length", [1, 87])
@pytest.mark.parametrize("shape", [(1, 1), (5, 51), (51, 5), (296, 64), (64, 296), (128, 130), (274, 100)])
def test_values_and_both_gradients_whatever_the_threads(shape, length):
    torch.manual_seed(0)
    outputs, inputs = shape
    sizes = [(3, length, inputs), shape, (3, length, outputs)]
    operands = [torch.randn(size).bfloat16().float() for size in sizes]
    expected = results(torch.nn.functional.linear, *(operand.double() for operand in operands))
    alone = results(thin.thin_linear, *operands)
    torch.testing.assert_close(alone, expected, check_dtype=False, rtol=2**-8, atol=1e-4)
    torch.set_num_threads(3)
    try:
        threaded = results(thin.thin_linear, *operands)
    finally:
        torch.set_num_threads(1)
    torch.testing.assert_close(threaded, alone, rtol=0, atol=0)


@pytest.mark.parametrize(("shape", "autocast"), [((50, 6), False), ((130, 130), True)])
def test_what_it_does_not_compute_is_left_to_torch(shape, autocast):
    with torch.autocast("cpu", enabled=autocast):
        assert thin.thin_linear(torch.ones(4, shape[1]), torch.ones(shape)) is NotImplemented
