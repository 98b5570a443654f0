"""Attention, and the choice of each query's best keys. attention.c and best.c say how they work."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nightloop.kernels.native import dense, is_bf16, product_precision, run

FEWEST_QUERIES = 8
"""A block has room for 32 queries, so for a decoded token or two torch is quicker."""


class Attend(torch.autograd.Function):
    """Causal attention of q [batch, queries, heads, width] to k and v [batch, keys, groups, ...]."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, chosen: Any, slopes: Any, sinks: Any, window: int) -> Tensor:
        batch, queries, heads, width = q.shape
        _, keys, groups, value_width = v.shape
        choosable_keys = 0
        choosing_heads = 1
        if chosen is not None:
            _, choosing_heads, _, choosable_keys = chosen.shape
        sizes = [batch, heads, groups, queries, keys, width, value_width, window, choosable_keys, choosing_heads]
        ctx.sizes = torch.tensor([*sizes, is_bf16(q)], device="cpu")  # the struct `shape` of attention.c
        out = q.new_empty(batch, queries, heads, value_width)
        log_sums = q.new_empty(batch, queries, heads, dtype=torch.float32)
        run("attention_forward", out, log_sums, q, k, v, chosen, slopes, sinks, ctx.sizes)
        ctx.save_for_backward(out, log_sums, q, k, v, chosen, slopes, sinks)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> Any:
        saved = ctx.saved_tensors
        _, _, q, k, v, _, slopes, sinks = saved
        batch, keys, groups, _ = k.shape
        heads = q.shape[2]
        # Each head of each sequence writes gradients of its own, which are summed afterwards.
        d_k = k.new_empty(batch, keys, groups, heads // groups, k.shape[3])
        d_v = v.new_empty(batch, keys, groups, heads // groups, v.shape[3])
        d_q = torch.empty_like(q)
        d_slopes, d_sinks = q.new_empty(2, batch, heads, dtype=torch.float32)
        d_out = dense(d_out, dtype=q.dtype)
        run("attention_backward", d_q, d_k, d_v, d_slopes, d_sinks, d_out, *saved, ctx.sizes)
        d_slopes = None if slopes is None else d_slopes.sum(0)
        d_sinks = None if sinks is None else d_sinks.sum(0)
        return d_q, _sum_over_group(d_k), _sum_over_group(d_v), None, d_slopes, d_sinks, None


def _sum_over_group(gradient: Tensor) -> Tensor:
    """Sum [batch, keys, groups, heads in a group, width] over the heads. A single head needs no copy."""
    if gradient.shape[3] == 1:
        return gradient.squeeze(3)
    return gradient.sum(3)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: int = 0,
    chosen: Tensor | None = None,
    slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    bonus: object = None,
    dropout: float = 0,
) -> Tensor:
    batch, heads, queries, width = q.shape
    _, groups, keys, _ = k.shape
    if bonus or dropout or heads % groups or not FEWEST_QUERIES <= queries <= keys:
        return NotImplemented
    if chosen is not None and chosen.shape[3] > keys:
        return NotImplemented

    precision = product_precision()
    q = dense(q.transpose(1, 2), dtype=precision)
    k = dense(k.transpose(1, 2), batch, keys, groups, width, dtype=precision)
    v = dense(v.transpose(1, 2), batch, keys, groups, v.shape[3], dtype=precision)
    if chosen is not None:
        chosen = chosen.expand(batch, -1, queries, -1).contiguous()
    if slopes is not None:
        slopes = dense(slopes, heads)
    if sinks is not None:
        sinks = dense(sinks, heads)
    return Attend.apply(q, k, v, chosen, slopes, sinks, window).transpose(1, 2)


attend_with = attend


def among_the_best(scores: Tensor, counts: Tensor, most: int) -> Tensor:
    queries, keys = scores.shape[-2:]
    rows = scores.numel() // keys
    best = scores.new_empty(scores.shape, dtype=torch.bool)
    counts = counts.long().expand(queries).contiguous()
    run("mark_best", best, dense(scores), counts, rows, queries, keys)
    return best
