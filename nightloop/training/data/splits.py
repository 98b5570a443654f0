"""Which documents are held out for validation and test."""

import math
from collections.abc import Iterator
from itertools import groupby

from nightloop.errors import InputError
from nightloop.training.data.spool import Document, Spool

HELD_OUT_SHARE = 0.05
MOST_HELD_OUT_BYTES = 4 * 2**20


class Splits:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        total = spool.size()
        # A small corpus gives up to a fifth of itself, so that a held-out split still fills some windows.
        self._target = int(min(max(total * HELD_OUT_SHARE, min(total / 5, 8192)), MOST_HELD_OUT_BYTES))
        self._longest = 2 * self._target
        fitting = spool.size(self._longest)
        if fitting < total / 2 and not spool.has_derived:
            spool.forget_origins()  # a few values of `id` or `url` for all the records name no documents
            fitting = spool.size(self._longest)
        if fitting < total / 2 or self._target > total / 10:
            # Whole documents that fit a held-out split would not represent the corpus, or would swallow it.
            spool.cut(section_bytes=max(self._target // 8, 512))
            fitting = spool.size(self._longest)
        if not fitting and total > 8192:
            mend = "Bring more sources, or give each passage a source_id of its own."
            raise InputError(f"its records come from so few sources that none can be held out. {mend}")

    def documents(self, split: str) -> Iterator[Document]:
        """Each once."""
        filled = {"validation": 0, "test": 0}
        for (_, together), documents in groupby(self._spool, key=lambda own: (own.origin, own.together)):
            emptier = min(filled, key=filled.__getitem__)
            held_out = filled[emptier] < self._target and together <= self._longest
            if held_out:
                filled[emptier] += together
            if split == (emptier if held_out else "train"):
                yield from documents

    def weighted(self, split: str) -> Iterator[Document]:
        """Only training documents are repeated or thinned, and only now that the others are set aside."""
        if split != "train":
            yield from self.documents(split)
            return
        for lap in range(math.ceil(self._spool.largest_weight)):
            yield from (own for own in self.documents(split) if own.weight - lap > own.origin[-1] / 256)
