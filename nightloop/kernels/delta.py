"""KDA's delta rule, from delta.c."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nightloop.kernels.native import dense, in_whole_vectors, run

STRETCH = 8
"""As in delta.c."""


class Delta(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trains: bool, memory: Tensor, *inputs: Tensor) -> Any:
        out, last = torch.empty_like(inputs[0]), memory.clone()
        marks = memory.new_empty(math.ceil(out.shape[1] / STRETCH), *memory.shape) if trains else None
        run("delta_forward", out, last, marks, *inputs, *out.shape)
        ctx.save_for_backward(marks, *inputs)
        return out, last

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_last: Tensor) -> Any:
        gradients, d_memory = [torch.empty_like(x) for x in ctx.saved_tensors[1:]], dense(d_last).clone()
        run("delta_backward", *gradients, d_memory, dense(d_out), *ctx.saved_tensors, *d_out.shape)
        return None, d_memory, *gradients


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, write: Tensor, memory: Tensor
) -> tuple[Tensor, Tensor]:
    sequences, length, width = q.shape
    inputs = [in_whole_vectors(dense(x, *q.shape)) for x in (q, k, v, log_decay.exp())]
    memory = in_whole_vectors(dense(memory, sequences, width, width), axes=2)
    out, memory = Delta.apply(torch.is_grad_enabled(), memory, *inputs, dense(write, sequences, length, 1))
    return out[..., :width], memory[:, :width, :width]
