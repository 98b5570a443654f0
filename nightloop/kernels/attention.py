"""Attention, and the choice of each query's best keys. attention.c and best.c say how."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nightloop.kernels.native import dense, run

FEWEST_QUERIES = 8
"""A block has room for 32, so for a decoded token or two torch is quicker."""


class Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, chosen: Any, slopes: Any, sinks: Any, window: int) -> Tensor:
        (batch, queries, heads, width), (_, keys, groups, value_width) = q.shape, v.shape
        choice = (0, 1) if chosen is None else (chosen.shape[3], chosen.shape[1])
        ctx.shape = torch.tensor(
            [batch, heads, groups, queries, keys, width, value_width, window, *choice], device="cpu"
        )
        out, log_sums = q.new_empty(batch, queries, heads, value_width), q.new_empty(batch, queries, heads)
        run("attention_forward", out, log_sums, q, k, v, chosen, slopes, sinks, ctx.shape)
        ctx.save_for_backward(out, log_sums, q, k, v, chosen, slopes, sinks)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> Any:
        _, _, q, k, v, _, slopes, sinks = saved = ctx.saved_tensors
        (batch, keys, groups, _), heads = k.shape, q.shape[2]
        d_k, d_v = (x.new_empty(batch, keys, groups, heads // groups, x.shape[3]) for x in (k, v))
        d_q, by_head = torch.empty_like(q), q.new_empty(2, batch, heads)
        run("attention_backward", d_q, d_k, d_v, *by_head, dense(d_out), *saved, ctx.shape)
        d_k, d_v = (d.sum(3) if heads > groups else d.squeeze(3) for d in (d_k, d_v))
        d_slopes, d_sinks = (None if x is None else d.sum(0) for x, d in zip((slopes, sinks), by_head, strict=True))
        return d_q, d_k, d_v, None, d_slopes, d_sinks, None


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
    (batch, heads, queries, width), (_, groups, keys, _) = q.shape, k.shape
    optional = 0 if chosen is None else chosen.shape[3]
    if bonus or dropout or heads % groups or not FEWEST_QUERIES <= queries <= keys or optional > keys:
        return NotImplemented
    k, v = (dense(x.transpose(1, 2), batch, keys, groups, size) for x, size in ((k, width), (v, v.shape[3])))
    if chosen is not None:
        chosen = chosen.expand(batch, -1, queries, -1).contiguous()
    slopes, sinks = (x if x is None else dense(x, heads) for x in (slopes, sinks))
    return Attend.apply(dense(q.transpose(1, 2)), k, v, chosen, slopes, sinks, window).transpose(1, 2)


attend_with = attend


def among_the_best(scores: Tensor, counts: Tensor, most: int) -> Tensor:
    best, (period, width) = scores.new_empty(scores.shape, dtype=torch.bool), scores.shape[-2:]
    counts = counts.long().expand(period).contiguous()
    run("mark_best", best, dense(scores), counts, scores.numel() // width, period, width)
    return best
