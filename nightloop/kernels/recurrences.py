"""The liquid layer's leak and the Elman cell, from recurrences.c."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from nightloop.kernels.native import activation_kind, dense, in_whole_vectors, run

WIDEST_ELMAN = 512
"""Beyond, the matrix leaves a core's cache, and a step is long enough to pay for calling torch."""


class Leak(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, drive: Tensor, keep: Tensor, take: Tensor, first: Tensor) -> Tensor:
        lines, length, width = drive.shape
        z = drive.new_empty(lines, 1 + length, width)
        z[:, :1] = first
        run("leaky_forward", z, drive, keep, take, *drive.shape)
        ctx.save_for_backward(z, drive, keep, take)
        return z[:, 1:]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_states: Tensor) -> Any:
        lines, _, width = d_states.shape
        d_drive, (d_keep, d_take, d_first) = d_states.new_empty(d_states.shape), d_states.new_zeros(3, lines, width)
        run("leaky_backward", d_drive, d_keep, d_take, d_first, dense(d_states), *ctx.saved_tensors, *d_states.shape)
        return d_drive, d_keep.sum(1), d_take.sum(1), d_first[:, None]


def leaky_scan(drive: Tensor, rate: Tensor, damping: float, z: Tensor) -> Tensor:
    rate = dense(rate, len(drive))
    return Leak.apply(dense(drive), damping * (-rate).exp(), -(-rate).expm1(), z)


class Recur(torch.autograd.Function):
    """From the first state and the drives [1 + T, B, d] to all the states."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, kind: int) -> Tensor:
        h, slopes = inputs.clone(), torch.empty_like(inputs[1:])
        run("elman_forward", h, slopes, dense(weight.T), *slopes.shape, kind)
        ctx.save_for_backward(h, slopes, weight)
        return h

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_h: Tensor) -> Any:
        (h, slopes, weight), d = ctx.saved_tensors, dense(d_h).clone()
        run("elman_backward", d, slopes, weight, *slopes.shape)
        return d, d[1:].flatten(0, 1).T @ h[:-1].flatten(0, 1), None


def elman_scan(drives: Tensor, weight: Tensor, act: nn.Module, h: Tensor) -> Tensor:
    if (kind := activation_kind(act)) is None or (width := drives.shape[2]) > WIDEST_ELMAN:
        return NotImplemented
    inputs = in_whole_vectors(torch.cat([h[None], drives.transpose(0, 1)]))
    return Recur.apply(inputs, in_whole_vectors(dense(weight, width, width), axes=2), kind)[1:, :, :width].transpose(
        0, 1
    )
