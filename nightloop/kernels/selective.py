"""Mamba's scan, from selective.c."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nightloop.kernels.native import dense, in_whole_vectors, run

STRETCH = 16
"""As in selective.c."""


class Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Tensor, rate: Tensor, drive: Tensor, write: Tensor, read: Tensor, h: Tensor) -> Any:
        y, last, marks = torch.empty_like(step), h.clone(), h.new_empty(math.ceil(step.shape[1] / STRETCH), *h.shape)
        ctx.shape = torch.tensor([*step.shape, len(rate)], device="cpu")
        run("selective_forward", y, last, marks, step, rate, drive, write, read, ctx.shape)
        ctx.save_for_backward(marks, step, rate, drive, write, read)
        return y, last

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor, d_last: Tensor) -> Any:
        _, step, _, *others = saved = ctx.saved_tensors
        d_step, *d_others = map(torch.empty_like, (step, *others))
        d_h, d_rate = dense(d_last).clone(), d_last.new_zeros(d_last.shape)
        run("selective_backward", d_step, d_rate, *d_others, d_h, dense(d_y), *saved, ctx.shape)
        return d_step, d_rate.sum(0), *d_others, d_h


def selective_scan(
    step: Tensor, rate: Tensor, drive: Tensor, write: Tensor, read: Tensor, h: Tensor
) -> tuple[Tensor, Tensor]:
    (batch, length, width), states = step.shape, len(rate)
    wide = step, dense(rate, states, width), dense(drive, *step.shape), dense(h, batch, states, width)
    step, rate, drive, h = map(in_whole_vectors, wide)
    y, h = Scan.apply(step, rate, drive, *(dense(x, batch, length, states) for x in (write, read)), h)
    return y[..., :width], h[..., :width]
