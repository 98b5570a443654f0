"""The linear maps into and out of a brain under autocast, with their weights' gradients from thin.c."""

import ctypes
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nightloop.kernels.native import c_function, product_precision, run

WIDEST_THIN_SIDE = 128
"""As in thin.c."""
LARGEST_WEIGHT = 2**18
"""Up to this many entries, a weight's gradient stays in a core's own cache."""


class ThinLinear(torch.autograd.Function):
    """x [rows, inputs] in bf16, times the transpose of a weight in fp32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        rounded = weight.bfloat16()
        ctx.save_for_backward(x, rounded)
        return x @ rounded.T

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, Tensor]:
        x, rounded = ctx.saved_tensors
        d_weight = rounded.new_empty(rounded.shape, dtype=torch.float32)
        run("thin_gradient", d_weight, d_y.contiguous(), x, len(x), *rounded.shape)
        return d_y @ rounded, d_weight


def thin_linear(x: Tensor, weight: Tensor) -> Any:
    trains_in_bf16 = torch.is_grad_enabled() and product_precision() == torch.bfloat16
    is_thin = min(weight.shape) <= WIDEST_THIN_SIDE and weight.numel() <= LARGEST_WEIGHT
    if not (trains_in_bf16 and is_thin and x.ndim > 1 and is_quicker()):
        return NotImplemented
    rows = x.flatten(0, -2).bfloat16().contiguous()
    return ThinLinear.apply(rows, weight).unflatten(0, x.shape[:-1])


def is_quicker() -> bool:
    """Tell whether this build and this processor have the products that thin.c needs."""
    ask = c_function("thin_is_quicker", ctypes.c_int64)
    return bool(ask and ask())
