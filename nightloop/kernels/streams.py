"""The mixing of residual streams or of experts' outputs, and Sinkhorn's balancing, from streams.c."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nightloop.kernels.native import dense, run


class Mix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor, x: Tensor, write: Tensor | None, fresh: Tensor | None) -> Tensor:
        y = x.new_empty(*matrix.shape[:-1], x.shape[-1])
        ctx.sizes = (x.shape[:-2].numel(), *matrix.shape[-2:], x.shape[-1])
        run("mix_forward", y, matrix, x, write, fresh, *ctx.sizes)
        ctx.save_for_backward(matrix, x, write, fresh)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> Any:
        gradients = tuple(x if x is None else torch.empty_like(x) for x in ctx.saved_tensors)
        run("mix_backward", *gradients, dense(d_y), *ctx.saved_tensors, *ctx.sizes)
        return gradients


def blend(streams: Tensor, weights: Tensor) -> Tensor:
    return Mix.apply(dense(weights, *streams.shape[:-1]).unsqueeze(-2), dense(streams), None, None).squeeze(-2)


def remix(streams: Tensor, matrix: Tensor, write: Tensor, fresh: Tensor) -> Tensor:
    *tokens, count, width = streams.shape
    written = dense(write, *tokens, count), dense(fresh, *tokens, width)
    return Mix.apply(dense(matrix.mT, *tokens, count, count), dense(streams), *written)


class Balance(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, start: Tensor, turns: int, floor: float) -> Tensor:
        balanced, ctx.how = torch.empty_like(start), (start.shape[2:].numel(), len(start), turns, floor)
        run("sinkhorn", balanced, start, None, *ctx.how)
        ctx.save_for_backward(start)
        return balanced

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_balanced: Tensor) -> Any:
        d_start = torch.empty_like(start := ctx.saved_tensors[0])
        run("sinkhorn", d_start, start, dense(d_balanced), *ctx.how)
        return d_start, None, None


def balance(matrix: Tensor, rounds: int, floor: float) -> Tensor:
    return Balance.apply(
        dense(matrix, len(matrix), len(matrix), *matrix.shape[2:]), max(1, 2 * rounds - 1), float(floor)
    )
