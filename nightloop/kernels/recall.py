"""Recall's lookups, from recall.c."""

import torch
from torch import Tensor

from nightloop.kernels.native import run


def suffix_hashes(ids: Tensor, multipliers: Tensor) -> Tensor:
    hashes = ids.new_empty(*ids.shape, len(multipliers))
    run("suffix_hashes", hashes, ids.contiguous(), multipliers, ids.numel(), *hashes.shape[1:])
    return hashes


def latest_followers(hashes: Tensor, ids: Tensor, count: int) -> Tensor:
    followers = hashes.new_empty(*hashes.shape, count)
    run("latest_followers", followers, hashes.contiguous(), _per_position(ids, hashes), *followers.shape)
    return followers


def remembered_followers(entries: Tensor, hashes: Tensor, places: Tensor, skip_own: bool) -> Tensor:
    no_others = hashes.new_empty(*hashes.shape[:2], 0)
    return with_remembered(no_others, entries, hashes, places, skip_own).unflatten(2, (hashes.shape[2], -1))


def with_remembered(others: Tensor, entries: Tensor, hashes: Tensor, places: Tensor, skip_own: bool) -> Tensor:
    batch, length, orders = hashes.shape
    n_others = others.shape[2]
    followers = hashes.new_empty(batch, length, n_others + orders * entries.shape[1])
    others = others.expand(batch, length, n_others).contiguous()
    inputs = (others, entries, hashes.contiguous(), _per_position(places, hashes))
    run("remembered_followers", followers, *inputs, n_others, batch * length, orders, *entries.shape, skip_own)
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
    evidence = followers.new_empty(batch, length, 2 * n_groups, dtype=torch.float32)
    run("follower_evidence", evidence, followers.contiguous(), groups, batch * length, count, n_groups)
    return evidence.add_(1).log_()  # torch's log1p takes several times as long
