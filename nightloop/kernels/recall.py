"""Recall's lookups, and the mixing of what they find into the logits, from recall.c."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nightloop.kernels.native import dense, run


def suffix_hashes(ids: Tensor, multipliers: Tensor) -> Tensor:
    hashes = ids.new_empty(*ids.shape, len(multipliers))
    run("suffix_hashes", hashes, ids.contiguous(), multipliers, ids.numel(), *hashes.shape[1:])
    return hashes


def latest_followers(hashes: Tensor, ids: Tensor, count: int) -> Tensor:
    followers = hashes.new_empty(*hashes.shape, count)
    run("latest_followers", followers, hashes.contiguous(), _per_position(ids, hashes), *followers.shape)
    return followers


def remembered_followers(entries: Tensor, hashes: Tensor, places: Tensor, skip_own: bool) -> Tensor:
    followers = hashes.new_empty(*hashes.shape, entries.shape[1])
    places = _per_position(places, hashes)
    sizes = (places.numel(), hashes.shape[2], *entries.shape)
    run("remembered_followers", followers, entries, hashes.contiguous(), places, *sizes, skip_own)
    return followers


def remember(entries: Tensor, hashes: Tensor, places: Tensor, next_ids: Tensor) -> Tensor:
    places = _per_position(places, hashes)
    sizes = (places.numel(), hashes.shape[2], *entries.shape)
    run("remember", entries, hashes.contiguous(), places, _per_position(next_ids, hashes), *sizes)
    return entries


def _per_position(integers: Tensor, like: Tensor) -> Tensor:
    """Give one int64 for each of the positions of `like` [B, T, ...], or refuse, as C would read past too few."""
    return integers.long().expand(like.shape[:2]).contiguous()


def follower_evidence(followers: Tensor, groups: Tensor, n_groups: int) -> Tensor:
    batch, length, count = followers.shape
    evidence = followers.new_zeros(batch, length, 2 * n_groups, dtype=torch.float32)
    run("follower_evidence", evidence, followers.contiguous(), groups, batch * length, count, n_groups)
    return evidence.add_(1).log_()  # torch's log1p takes several times as long


class Favour(torch.autograd.Function):
    """Logits with followers mixed in. `lookups` are the followers, their groups, and where each token is first seen."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, trust: Tensor, lookups: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        batch, length, width = logits.shape
        count = lookups[0].shape[2]
        mixed = torch.empty_like(logits)
        unmixed = logits.new_empty(batch, length, count)
        ctx.arguments = (*lookups, batch * length, length, width, count, trust.shape[2] // 2)
        run("favour_forward", mixed, unmixed, logits, trust, *ctx.arguments)
        ctx.save_for_backward(mixed, unmixed, trust)
        return mixed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_mixed: Tensor) -> Any:
        mixed, unmixed, trust = ctx.saved_tensors
        d_logits = torch.empty_like(mixed)
        d_trust = torch.zeros_like(trust)
        run("favour_backward", d_logits, d_trust, dense(d_mixed), mixed, unmixed, trust, *ctx.arguments)
        return d_logits, d_trust, None


def favour_followers(logits: Tensor, trust: Tensor, followers: Tensor, groups: Tensor, first_seen: Tensor) -> Tensor:
    if followers.max() >= logits.shape[2]:  # a memory from a damaged file
        return NotImplemented
    lookups = (followers.contiguous(), groups, first_seen.int())
    return Favour.apply(dense(logits), dense(trust), lookups)
