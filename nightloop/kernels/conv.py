"""The short convolution before Mamba's and KDA's scans, from conv.c."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nightloop.kernels.native import dense, run


class Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor) -> Tensor:
        (batch, padded, width), taps = x.shape, len(weights) - 1
        y, ctx.sizes = x.new_empty(batch, padded - taps + 1, width), (batch, padded - taps + 1, taps, width)
        run("conv_forward", y, x, weights, *ctx.sizes)
        ctx.save_for_backward(x, weights)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> Any:
        x, weights = ctx.saved_tensors
        d_x, d_weights = torch.zeros_like(x), x.new_zeros(len(x), *weights.shape)
        run("conv_backward", d_x, d_weights, dense(d_y), x, weights, *ctx.sizes)
        return d_x, d_weights.sum(0)


def silu_conv(padded: Tensor, taps: Tensor, bias: Tensor | None) -> Tensor:
    weights = torch.cat([taps.T, taps.new_zeros(1, len(taps)) if bias is None else bias[None]])
    return Convolve.apply(dense(padded), dense(weights, len(weights), padded.shape[2]))
