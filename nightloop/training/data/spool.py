"""Documents parked on disk, so that they can be deduplicated, shuffled and split in constant memory."""

import hashlib
import os
import re
import sqlite3
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from nightloop.training.data.documents import Stream

PIECE_BYTES = 2**16
_BREAKS = [
    re.compile(pattern)
    for pattern in (
        rb"(?<=\n\n)[^\n]",  # a paragraph
        rb"(?<=\n)[^\n]",  # a line
        rb"(?<=\S) |(?<=\xe3\x80\x82)[^\x80-\xbf]",  # a word, or a Chinese sentence
        rb"[^\x80-\xbf]",  # a character
    )
]


@dataclass(frozen=True)
class Document:
    start: int
    length: int


class Spool:
    """The distinct documents, in the order of their hashes: shuffled, whatever order they came in."""

    def __init__(self, folder: Path) -> None:
        self._text = (folder / "spool.txt").open("w+b")
        self._index = sqlite3.connect(folder / "spool.db", check_same_thread=False)  # the BPE trainer pulls
        self._index.execute("PRAGMA journal_mode = OFF")
        self._index.execute("CREATE TABLE documents (digest BLOB PRIMARY KEY, start, length) WITHOUT ROWID")
        self.duplicates = 0

    def close(self) -> None:
        self._text.close()
        self._index.close()

    def extend(self, stream: Stream) -> None:
        start, digest = self._text.seek(0, os.SEEK_END), _Digest()
        for piece in stream:
            if piece is not None:
                content = piece.encode()
                self._text.write(content)
                digest.update(content)
            else:
                self._register(digest, Document(start, self._text.tell() - start))
                start, digest = self._text.tell(), _Digest()

    def _register(self, digest: "_Digest", document: Document) -> None:
        if not digest.blank:
            row = (digest.value(), document.start, document.length)
            self.duplicates += 1 - self._index.execute("INSERT OR IGNORE INTO documents VALUES (?,?,?)", row).rowcount

    def __iter__(self) -> Iterator[Document]:
        return (Document(*row) for row in self._index.execute("SELECT start, length FROM documents ORDER BY digest"))

    def size(self, longest: int = 2**62) -> int:
        """The bytes in all documents that are no longer than `longest`."""
        return int(
            self._index.execute("SELECT total(length) FROM documents WHERE length <= ?", (longest,)).fetchone()[0]
        )

    def cut(self, section_bytes: int) -> None:
        """Replace each document that is long enough by its sections."""
        longer_than = 2 * section_bytes
        long = self._index.execute("SELECT start, length FROM documents WHERE length > ?", (longer_than,)).fetchall()
        self._index.execute("DELETE FROM documents WHERE length > ?", (longer_than,))
        for start, length in long:
            for section in self._sections(Document(start, length), section_bytes):
                digest = _Digest()
                digest.update(section)
                self._register(digest, Document(start, len(section)))
                start += len(section)

    def read(self, document: Document) -> Iterator[str]:
        """The document's text, in pieces that end at natural breaks."""
        return (section.decode() for section in self._sections(document, PIECE_BYTES))

    def _sections(self, document: Document, about: int) -> Iterator[bytes]:
        position, end = document.start, document.start + document.length
        while position < end:
            self._text.seek(position)
            block = self._text.read(min(about * 3 // 2, end - position))
            if position + len(block) < end:
                block = block[: _break_in(block, about // 2)]
            position += len(block)
            yield block


def _break_in(block: bytes, earliest: int) -> int:
    """The best kind of break. Among those the text itself chooses, so a repeated passage is cut alike twice."""
    for pattern in _BREAKS:
        if places := [match.start() for match in pattern.finditer(block, earliest, len(block) - 32)]:
            return min(places, key=lambda place: zlib.crc32(block[place : place + 32]))
    raise AssertionError("valid UTF-8 starts a character every four bytes")


class _Digest:
    """A hash under which documents that differ only in white space are duplicates."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self.blank = True

    def update(self, content: bytes) -> None:
        visible = content.translate(None, b" \t\r\n")
        self._hash.update(visible)
        self.blank &= not visible

    def value(self) -> bytes:
        return self._hash.digest()[:16]
