"""What the tests of the kernels share: shapes to draw, and the comparison of a kernel with its plain operator."""

import torch
from hypothesis import settings
from hypothesis import strategies as st

from nightloop.models.modules.parts import activation

some = settings(max_examples=25)
FEW = st.integers(1, 3)
LENGTHS = st.integers(1, 70)
WIDTHS = st.sampled_from([1, 3, 8, 16, 20, 32, 48, 70])
ACTS = st.sampled_from(["silu", "gelu", "gelu_new", "tanh", "relu2"]).map(activation)


def is_real(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def results(operator, arguments, dtype, threads=1):
    arguments = [x.detach().to(dtype).requires_grad_() if is_real(x) else x for x in arguments]
    torch.set_num_threads(threads)
    try:
        outputs = operator(*arguments)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        pulls = [torch.arange(x.numel()).view(x.shape).sin().to(dtype) for x in outputs]
        return [*outputs, *torch.autograd.grad(outputs, list(filter(is_real, arguments)), pulls)]
    finally:
        torch.set_num_threads(1)


def check(operator, *arguments, tolerance=2e-5):
    """Errors are measured against each result's largest entry."""
    fast = results(operator, arguments, torch.float32)
    plain = results(operator.__wrapped__, arguments, torch.float64)
    assert any(kernels_behind(fast[0].grad_fn))
    for ours, expected, threaded in zip(fast, plain, results(operator, arguments, torch.float32, 3), strict=True):
        bound = tolerance * max(1, expected.abs().max().item())
        torch.testing.assert_close(ours.double(), expected, rtol=0, atol=bound)
        torch.testing.assert_close(threaded, ours, rtol=0, atol=bound / 5)


def kernels_behind(node):
    """So that a test cannot pass by comparing the plain operator with itself."""
    if getattr(node, "_forward_cls", None) and node._forward_cls.__module__.startswith("nightloop.kernels"):
        yield node
    for parent, _ in node.next_functions if node else ():
        yield from kernels_behind(parent)


def random(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape[::-1]).permute(*reversed(range(len(shape)))) for shape in shapes]  # strided, as views are
