"""DeepSeek V4's indexer: its scores and its loss, from indexer.c, and its choice of entries."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nightloop.kernels.attention import FEWEST_QUERIES, among_the_best
from nightloop.kernels.native import dense, in_whole_vectors, run


def _shape(q: Tensor, turned: Tensor, count: int) -> Tensor:
    """The struct `shape` of indexer.c."""
    return torch.tensor([*q.shape, count, turned.shape[2]], device="cpu")


class IndexScores(torch.autograd.Function):
    """The scores of q [batch, length, heads, width] for the first `count` keys of `turned` [batch, width, pitch]."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, turned: Tensor, mix: Tensor, count: int) -> Tensor:
        scores = q.new_empty(*q.shape[:2], count)
        ctx.shape = _shape(q, turned, count)
        run("index_forward", scores, q, turned, mix, ctx.shape)
        ctx.save_for_backward(q, turned, mix)
        return scores

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_scores: Tensor) -> Any:
        q, turned, mix = ctx.saved_tensors
        gradients = torch.empty_like(q), torch.zeros_like(turned), torch.empty_like(mix)
        run("index_backward", *gradients, dense(d_scores), dense(turned.mT), q, turned, mix, ctx.shape)
        return *gradients, None


def index_scores(q: Tensor, keys: Tensor, mix: Tensor) -> Tensor:
    batch, heads, length, width = q.shape
    count = keys.shape[1]
    if length < FEWEST_QUERIES or not count:
        return NotImplemented
    turned = in_whole_vectors(keys.expand(batch, count, width).mT, axes=2)
    return IndexScores.apply(in_whole_vectors(q.transpose(1, 2)), turned, dense(mix, batch, length, heads), count)


class Divergence(torch.autograd.Function):
    """The mean KL divergence from attention to the softmax of the scores. The forward pass finds its gradient too."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, visible: Tensor, q: Tensor, turned: Tensor) -> Tensor:
        attention = torch.zeros_like(scores)
        predicted = torch.zeros_like(scores)
        log_sums = scores.new_zeros(*scores.shape[:2], 1)
        shape = _shape(q, turned, count=scores.shape[2])
        run("index_lesson", attention, predicted, log_sums, scores, visible, q, turned, shape)
        queries = log_sums.numel()
        ctx.save_for_backward(predicted.sub_(attention).div_(queries))
        log_attention = attention.clamp(min=torch.finfo(attention.dtype).tiny).log_()
        log_ratios = log_attention.sub_(scores).add_(log_sums)
        log_ratios.masked_fill_(~visible, 0)  # an attention of 0 would not cancel a score of -inf
        return log_ratios.mul_(attention).sum() / queries

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_loss: Tensor) -> Any:
        [slopes] = ctx.saved_tensors
        return slopes * d_loss, None, None, None


def indexer_loss(scores: Tensor, q: Tensor, entries: Tensor, visible: Tensor) -> Tensor:
    batch, length, count = scores.shape
    _, heads, _, width = q.shape
    q = dense(q.detach().transpose(1, 2), batch, length, heads, width)
    turned = in_whole_vectors(dense(entries.detach(), batch, count, width).mT * width**-0.5)
    return Divergence.apply(dense(scores), dense(visible, *scores.shape, dtype=torch.bool), q, turned)


def best_entries(scores: Tensor, visible: Tensor, count: int) -> Tensor:
    count = min(count, scores.shape[-1])
    counts = torch.tensor(count, device="cpu")
    return among_the_best(scores.where(visible, -torch.inf), counts, most=count) & visible
