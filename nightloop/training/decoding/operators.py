"""Translates those of our own tuned operators that have an instruction. Any other is recorded in its plain version.

Each function takes the tape and the operator's arguments. Its result has the right shape, but only zeros in it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nightloop.kernels.native import WIDEST_VECTOR
from nightloop.training.decoding.tape import Tape, Unrecordable


@dataclass(frozen=True, eq=False)
class Cache:
    """Stands for a tensor [..., S, c] that gains an entry with each token. Only the operators below can read it."""

    entries: Tensor
    """Room for the whole context, [..., capacity, pitch]."""
    newest: Tensor
    before: Tensor
    """The tensor in the state that this takes the place of."""

    def __getitem__(self, index: Any) -> Tensor:
        if index != (slice(None),) * (self.newest.ndim - 2) + (slice(-1, None),):
            raise Unrecordable("a module reads a cache's older entries")
        return self.newest

    def squeeze(self, axis: int) -> "Cache":
        return Cache(self.entries, self.newest.squeeze(axis), self.before)


class Operators:
    """The translations, under the operators' names."""

    def __init__(self, tape: Tape, context: int) -> None:
        self._tape = tape
        self._capacity = _in_whole_vectors(context) + WIDEST_VECTOR  # attention reads keys a vector at a time

    def named(self, name: str) -> Callable[..., Any] | None:
        return getattr(self, name, None)

    def extend_caches(self, state: list[Tensor], window: int, *new: Tensor) -> tuple[list[Cache], list[Cache]]:
        caches = []
        for before, entry in zip(state, new, strict=True):
            pitch = _in_whole_vectors(entry.shape[-1]) if entry.is_floating_point() else entry.shape[-1]
            entries = torch.empty(*entry.shape[:-2], self._capacity, pitch, dtype=entry.dtype)
            self._tape.variable(entries, lasting=True)
            self._tape.emit("APPEND", entries[..., :1, : entry.shape[-1]], entry, numbers=(pitch * entry.itemsize,))
            caches.append(Cache(entries=entries, newest=entry, before=before))
        return caches, caches

    def attend(self, q: Tensor, k: Cache, v: Cache, window: int = 0) -> Tensor:
        return self.attend_with(q, k, v, window)

    def attend_with(
        self, q: Tensor, k: Cache, v: Cache, window: int = 0, *others: Any, slopes: Tensor | None = None, **more: Any
    ) -> Tensor:
        _require_caches(k, v)
        if others or any(value not in (None, 0) for value in more.values()) or k.newest.shape != v.newest.shape:
            raise Unrecordable("attention has an addition that C lacks")
        _, groups, _, channels = k.newest.shape
        heads = torch.zeros(q.shape)
        by_group = (groups, -1, channels)
        slopes = torch.zeros(q.shape[1]) if slopes is None else slopes
        inputs = (
            self._tape.dense(q)[0, :, 0].view(by_group),
            k.entries[0, :, :1],
            v.entries[0, :, :1],
            slopes.view(groups, -1, 1),
            self._tape.variable(torch.empty(self._capacity)),  # room for the scores
        )
        numbers = (window, channels, k.entries.shape[-1])
        self._tape.emit("ATTEND", heads.view(by_group), *inputs, numbers=numbers, scalar=channels**-0.5, rows=True)
        return heads

    def learned_positions(self, vectors: Tensor, start: Tensor, length: int) -> Tensor:
        return vectors.index_select(0, start.view(1))

    def unit_rms(self, x: Tensor, weight: Tensor | None = None, eps: float = 1e-5) -> Tensor:
        y = self._tape.emit("UNIT_RMS", torch.zeros(x.shape), self._tape.dense(x), scalar=eps, rows=True)
        return y if weight is None else y * weight

    def picked_linear(self, x: Tensor, weight: Tensor, picked: Tensor) -> Tensor:
        count, columns, depth = weight.shape
        inputs = (self._tape.dense(x), self._tape.packed(weight.mT), picked[:, None])
        return self._tape.emit(
            "PICKED_LINEAR", torch.zeros(len(x), columns), *inputs, numbers=(depth, count), rows=True
        )

    def latest_followers(self, hashes: Cache, ids: Cache, count: int) -> Tensor:
        """Give the followers of the last position alone."""
        _require_caches(hashes, ids)
        orders = hashes.entries.shape[-1]
        followers = torch.zeros(1, 1, orders, count, dtype=torch.int64)
        inputs = (hashes.entries[0, 0, :, None], ids.entries[0, 0])
        return self._tape.emit("LATEST_FOLLOWERS", followers, *inputs, numbers=(orders,), rows=True)

    def first_positions(self, history: Cache, vocab_size: int, length: int) -> Tensor:
        _require_caches(history)
        first_seen = torch.zeros(1, vocab_size, dtype=torch.int64)
        return self._tape.emit("FIRST_SEEN", first_seen, history.entries[0, 0], rows=True)

    def follower_evidence(self, followers: Tensor, groups: Tensor, n_groups: int) -> Tensor:
        counts = torch.zeros(1, 1, 2 * n_groups)
        inputs = (self._tape.dense(followers), groups)
        return self._tape.emit("FOLLOWER_EVIDENCE", counts, *inputs, numbers=(len(groups),), rows=True).log1p()

    def favour_followers(
        self, logits: Tensor, trust: Tensor, followers: Tensor, groups: Tensor, first_seen: Tensor
    ) -> Tensor:
        inputs = map(self._tape.dense, (logits, trust, followers, groups, first_seen.int()))
        numbers = (len(groups), trust.shape[2] // 2)
        return self._tape.emit("FAVOUR_FOLLOWERS", torch.zeros(logits.shape), *inputs, numbers=numbers, rows=True)


def _in_whole_vectors(count: int) -> int:
    return count + -count % WIDEST_VECTOR


def _require_caches(*values: Any) -> None:
    if not all(isinstance(value, Cache) for value in values):
        raise Unrecordable("a module grows its state without `extend_caches`")
