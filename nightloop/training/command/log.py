"""What a program printed: its beginning and its end."""

import re
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from nightloop.training.command.metric import ESCAPES

HEAD_BYTES, TAIL_BYTES = 2**16, 2**17
PIECE_BYTES = 2**16
LAST_LINES, LINE_CHARACTERS = 10, 200


class CappedLog:
    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._head = self._tail = b""
        self._size, self._saved = 0, -1

    def add(self, piece: bytes) -> None:
        with self._lock:
            room = HEAD_BYTES - len(self._head)
            self._head, self._tail = self._head + piece[:room], (self._tail + piece[room:])[-TAIL_BYTES:]
            self._size += len(piece)

    def save(self) -> None:
        with self._lock:
            if self._saved != self._size:
                self._saved, dropped = self._size, self._size - len(self._head) - len(self._tail)
                gap = f"\n[{dropped:,} bytes left out]\n".encode() if dropped else b""
                self._path.write_bytes(self._head + gap + self._tail)

    def text(self) -> str:
        return (self._head + self._tail).decode("utf-8", "replace")

    def last_lines(self) -> list[str]:
        """As a terminal would leave them, and safe to print on one."""
        shown = (line.rstrip().rpartition("\r")[2] for line in ESCAPES.sub("", self.text()).split("\n"))
        lines = [line[-LINE_CHARACTERS:] for line in shown if line][-LAST_LINES:]
        return [re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", line) for line in lines]


def drain(pipe: IO[bytes] | None, *readers: Callable[[bytes], None]) -> threading.Thread:
    """Hands each piece to the readers, and at the end an empty one."""

    def read() -> None:
        with suppress(ValueError, OSError):  # the pipe is closed under us when its program is killed
            while pipe:
                piece = pipe.read(PIECE_BYTES)
                for reader in readers:
                    reader(piece)
                if not piece:
                    return

    thread = threading.Thread(target=read, daemon=True)
    thread.start()
    return thread
