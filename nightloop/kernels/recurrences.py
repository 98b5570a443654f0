"""The Elman cell, from recurrences.c."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from nightloop.kernels.native import activation_kind, dense, in_whole_vectors, run

WIDEST_ELMAN = 512
"""Beyond this width the matrix leaves a core's cache, and a step is long enough to pay for calling torch."""


class ElmanScan(torch.autograd.Function):
    """Turns the first state and the drives, [1 + T, B, d], into all the states."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, kind: int) -> Tensor:
        h = inputs.clone()
        slopes = torch.empty_like(inputs[1:])  # of the activation
        run("elman_forward", h, slopes, dense(weight.T), *slopes.shape, kind)
        ctx.save_for_backward(h, slopes, weight)
        return h

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_h: Tensor) -> Any:
        h, slopes, weight = ctx.saved_tensors
        d_inputs = dense(d_h).clone()
        run("elman_backward", d_inputs, slopes, weight, *slopes.shape)
        d_weight = d_inputs[1:].flatten(0, 1).T @ h[:-1].flatten(0, 1)
        return d_inputs, d_weight, None


def elman_scan(drives: Tensor, weight: Tensor, act: nn.Module, h: Tensor) -> Tensor:
    kind = activation_kind(act)
    width = drives.shape[2]
    if kind is None or width > WIDEST_ELMAN:
        return NotImplemented
    inputs = in_whole_vectors(torch.cat([h[None], drives.transpose(0, 1)]))
    weight = in_whole_vectors(dense(weight, width, width), axes=2)
    states = ElmanScan.apply(inputs, weight, kind)
    return states[1:, :, :width].transpose(0, 1)
