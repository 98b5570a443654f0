"""The mixing of residual streams, and attention over depth, from streams.c."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nightloop.kernels.native import BAND, NORM_EPS, dense, run
from nightloop.kernels.structs import struct_of

FLOATS_IN_A_TERM = 3
"""As in streams.c."""


class Mix(torch.autograd.Function):
    """Computes `matrix.mT @ x` for each token, plus the outer product of `write` and `fresh` if they are given."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, x: Tensor, write: Tensor | None, fresh: Tensor | None) -> Tensor:
        tokens = x.shape[:-2].numel()
        inputs, outputs = matrix.shape[-2:]
        width = x.shape[-1]
        y = x.new_empty(*x.shape[:-2], outputs, width)
        ctx.sizes = (tokens, outputs, inputs, width)
        run("mix_forward", y, matrix, x, write, fresh, *ctx.sizes)
        ctx.save_for_backward(matrix, x, write, fresh)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> Any:
        saved = ctx.saved_tensors
        gradients = tuple(None if x is None else torch.empty_like(x) for x in saved)
        run("mix_backward", *gradients, dense(d_y), *saved, *ctx.sizes)
        return gradients


def blend(streams: Tensor, weights: Tensor) -> Tensor:
    one_column = dense(weights, *streams.shape[:-1]).unsqueeze(-1)
    return Mix.apply(one_column, dense(streams), None, None).squeeze(-2)


def remix(streams: Tensor, matrix: Tensor, write: Tensor, fresh: Tensor) -> Tensor:
    *tokens, count, width = streams.shape
    write = dense(write, *tokens, count)
    fresh = dense(fresh, *tokens, width)
    return Mix.apply(dense(matrix, *tokens, count, count), dense(streams), write, fresh)


class AttendOverDepth(torch.autograd.Function):
    """Each token's softmax mix of its sources, whose keys are those sources at a root mean square of 1."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, *sources: Tensor) -> Tensor:
        y = torch.empty_like(sources[0])
        ctx.sizes = (y.shape[:-1].numel(), len(sources), len(query))
        terms = y.new_empty(*ctx.sizes[:2], FLOATS_IN_A_TERM)
        run("depth_forward", y, terms, query, struct_of(sources), *ctx.sizes, NORM_EPS)
        ctx.save_for_backward(terms, query, *sources)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> Any:
        terms, query, *sources = ctx.saved_tensors
        d_sources = [torch.empty_like(source) for source in sources]
        d_query_by_band = query.new_zeros(math.ceil(len(terms) / BAND), len(query))
        inputs = (dense(d_y), terms, query, struct_of(sources))
        run("depth_backward", d_query_by_band, struct_of(d_sources), *inputs, *ctx.sizes)
        return d_query_by_band.sum(0), *d_sources


def attend_over_depth(query: Tensor, sources: Sequence[Tensor], keys: Sequence[Tensor]) -> Tensor:
    """C scales each source's logit and makes no key, which halves the traffic to memory."""
    if keys:  # an edited export may have made them in its own way
        return NotImplemented
    shape = (*sources[0].shape[:-1], len(query))
    if query.ndim != 1 or not all(source.is_cpu and source.shape == shape for source in sources):
        return NotImplemented
    return AttendOverDepth.apply(dense(query), *map(dense, sources))
