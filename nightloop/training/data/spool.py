"""Documents parked on disk, so that they can be deduplicated, shuffled and split in constant memory."""

import hashlib
import os
import re
import sqlite3
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from nightloop.training.data.chat import MARKS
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
    weight: float = 1
    origin: bytes = b""
    """A hash that it shares with the documents of its Origin, if it has one."""
    together: int = 0
    """The bytes of all the documents of that origin."""


class Spool:
    """The distinct documents, in the order of their origins' hashes: shuffled, whatever order they came in."""

    def __init__(self, folder: Path) -> None:
        self._text = (folder / "spool.txt").open("w+b")
        self._index = sqlite3.connect(folder / "spool.db", check_same_thread=False)  # the BPE trainer pulls
        self._index.execute("PRAGMA journal_mode = OFF")
        self._index.execute("CREATE TABLE documents (digest BLOB PRIMARY KEY, start, length, weight, origin)")
        self._index.execute(
            "CREATE VIEW grouped AS SELECT *, sum(length) OVER kin AS together, min(digest) OVER kin AS lead "
            "FROM documents WINDOW kin AS (PARTITION BY origin)"
        )
        self.duplicates, self.has_chat, self.has_derived, self.largest_weight = 0, False, False, 0.0

    def close(self) -> None:
        self._text.close()
        self._index.close()

    def extend(self, stream: Stream, weight: float = 1) -> None:
        start, digest, origin = self._text.seek(0, os.SEEK_END), _Digest(), b""
        self.largest_weight = max(self.largest_weight, weight)
        for piece in stream:
            if isinstance(piece, str):
                self._text.write(content := piece.encode())
                digest.update(content)
                self.has_chat |= piece.startswith((MARKS["user"], MARKS["assistant"]))
            elif piece:  # it may be another document's hash
                self.has_derived |= piece.derived
                is_hash = re.fullmatch("[0-9a-f]{32}", piece.key)
                origin = (
                    bytes.fromhex(piece.key) if is_hash else hashlib.sha256(ascii(piece.key).encode()).digest()[:16]
                )
            else:
                self._register(digest, Document(start, self._text.tell() - start, weight, origin))
                start, digest, origin = self._text.tell(), _Digest(), b""

    def _register(self, digest: "_Digest", document: Document) -> None:
        row = (digest.value(), document.start, document.length, document.weight, document.origin or digest.value())
        if (
            not digest.blank
            and not self._index.execute("INSERT OR IGNORE INTO documents VALUES (?,?,?,?,?)", row).rowcount
        ):
            self.duplicates += 1
            origin = "CASE WHEN origin = digest THEN ?5 WHEN ?5 = digest THEN origin ELSE min(origin, ?5) END"
            self._index.execute(
                f"UPDATE documents SET weight = max(weight, ?4), origin = {origin} WHERE digest = ?1", row
            )

    def __iter__(self) -> Iterator[Document]:
        rows = self._index.execute("SELECT start, length, weight, lead, together FROM grouped ORDER BY lead, digest")
        return (Document(*row) for row in rows)

    def size(self, longest: int = 2**62) -> int:
        """The bytes in all origins that have no more than `longest`."""
        return int(
            self._index.execute("SELECT total(length) FROM grouped WHERE together <= ?", (longest,)).fetchone()[0]
        )

    def forget_origins(self) -> None:
        self._index.execute("UPDATE documents SET origin = digest")

    def cut(self, section_bytes: int) -> None:
        """Replace each document that is long enough by its sections, unless others share its origin."""
        query = "SELECT digest, start, length, weight FROM grouped WHERE length > ? AND length = together"
        long = self._index.execute(query, (2 * section_bytes,)).fetchall()
        self._index.executemany("DELETE FROM documents WHERE digest = ?", [row[:1] for row in long])
        for _, start, length, weight in long:
            for section in self._sections(Document(start, length), section_bytes):
                digest = _Digest()
                digest.update(section)
                self._register(digest, Document(start, len(section), weight))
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


def digest_of_text(text: str) -> str:
    """As a record's origin, it ties the record to the document with this text."""
    (digest := _Digest()).update(text.encode())
    return digest.value().hex()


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
