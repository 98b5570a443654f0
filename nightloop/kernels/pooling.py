"""The pooling of DeepSeek V4's compressor, from pooling.c."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nightloop.kernels.native import dense, run


class Pool(torch.autograd.Function):
    """Pools the values and scores in tokens [2, batch, length, projected]. An entry takes `spans` blocks in a row."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, place: Tensor, spans: int) -> Tensor:
        _, batch, length, projected = tokens.shape
        rate = len(place)
        entries = length // rate - (spans - 1)
        width = projected // spans
        ctx.shape = torch.tensor([batch, length, entries, rate, spans, width], device="cpu")  # the struct `shape`
        pooled = tokens.new_zeros(batch, entries, width)
        run("pool_forward", pooled, *tokens, place, ctx.shape)
        ctx.save_for_backward(pooled, tokens, place)
        return pooled

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_pooled: Tensor) -> Any:
        pooled, tokens, place = ctx.saved_tensors
        d_tokens = torch.zeros_like(tokens)
        run("pool_backward", *d_tokens, dense(d_pooled), pooled, *tokens, place, ctx.shape)
        blocks = tokens.shape[2] // len(place)
        d_finished_scores = d_tokens[1, :, : blocks * len(place)].unflatten(1, (blocks, -1))
        return d_tokens, d_finished_scores.sum((0, 1)), None


def pool_blocks(tokens: Tensor, place: Tensor, overlap: bool) -> Tensor:
    _, batch, length, projected = tokens.shape
    spans = 2 if overlap else 1
    if length < spans * len(place) or projected % spans:
        return NotImplemented
    return Pool.apply(dense(tokens, 2, batch, length, projected), dense(place, len(place), projected), spans)
