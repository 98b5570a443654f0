"""Which documents are held out for validation and test."""

from collections.abc import Iterator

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
        if spool.size(self._longest) < total / 2 or self._target > total / 10:
            # Whole documents that fit a held-out split would not represent the corpus, or would swallow it.
            spool.cut(section_bytes=max(self._target // 8, 512))

    def documents(self, split: str) -> Iterator[Document]:
        filled = {"validation": 0, "test": 0}
        for document in self._spool:
            emptier = min(filled, key=filled.__getitem__)
            held_out = filled[emptier] < self._target and document.length <= self._longest
            if held_out:
                filled[emptier] += document.length
            if split == (emptier if held_out else "train"):
                yield document
