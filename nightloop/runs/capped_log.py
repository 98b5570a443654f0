"""What a program printed: its beginning and its end, in whole lines and without secrets."""

import re
import selectors
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from nightloop.runs.secrets import Mask

HEAD_BYTES = 2**16
TAIL_BYTES = 2**17
PIECE_BYTES = 2**16
LAST_LINES = 10
LINE_CHARACTERS = 200
HELD_BACK = 2**12
"""So much is kept back of a line that is too long to wait for, so that no secret is cut in two before it is masked."""
ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\([A-Z])")
"""A terminal's codes for colours, cursor moves and titles."""

Sink = Callable[[bytes], None]
"""It gets each piece of a stream, and at the end an empty one."""


class CappedLog:
    """A log file that keeps only the beginning and the end of what it is given."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._head = b""
        self._tail = b""
        self._size = 0
        self._saved_size: int | None = None

    def add(self, piece: bytes) -> None:
        with self._lock:
            room = HEAD_BYTES - len(self._head)
            self._head += piece[:room]
            self._tail = (self._tail + piece[room:])[-TAIL_BYTES:]
            self._size += len(piece)

    def save(self) -> None:
        with self._lock:
            if self._saved_size == self._size:
                return
            self._saved_size = self._size
            dropped = self._size - len(self._head) - len(self._tail)
            gap = f"\n[{dropped:,} bytes left out]\n" if dropped else ""
            self._path.write_bytes(self._head + gap.encode() + self._tail)

    def text(self) -> str:
        return (self._head + self._tail).decode("utf-8", "replace")

    def last_lines(self) -> list[str]:
        return [line[-LINE_CHARACTERS:] for line in as_shown(self.text(), LAST_LINES)]


def as_shown(output: str, count: int) -> list[str]:
    """So many of the output's last lines as a terminal would leave them, and safe to print on one."""
    shown = (line.rstrip().rpartition("\r")[2] for line in ESCAPES.sub("", output).split("\n"))
    lines = [line for line in shown if line][-count:]
    return [re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", line) for line in lines]


class WholeLines:
    """One stream on its way to a log. A program writes a line in parts, and the other stream must not come between."""

    def __init__(self, log: CappedLog, mask: Mask) -> None:
        self._log = log
        self._mask = mask
        self._unfinished = b""

    def feed(self, piece: bytes) -> None:
        """An empty piece ends the stream."""
        if not piece and self._unfinished:
            piece = b"\n"
        content = self._unfinished + piece
        end = max(content.rfind(b"\n"), content.rfind(b"\r")) + 1
        self._log.add(self._masked(content[:end]))
        self._unfinished = content[end:]
        if len(self._unfinished) > PIECE_BYTES:
            masked = self._masked(self._unfinished)
            self._log.add(masked[:-HELD_BACK])
            self._unfinished = masked[-HELD_BACK:]

    def _masked(self, content: bytes) -> bytes:
        return self._mask(content.decode("utf-8", "surrogateescape")).encode("utf-8", "surrogateescape")


@dataclass(frozen=True)
class Stream:
    """One of a program's pipes, with the log and the reader of scores that its pieces go to."""

    pipe: IO[bytes] | None
    to_log: Sink
    to_reader: Sink

    def fileno(self) -> int:
        assert self.pipe
        return self.pipe.fileno()


def drain(pipe: IO[bytes] | None, *sinks: Sink) -> threading.Thread:
    """Reads a pipe in the background, until it closes."""

    def read_all() -> None:
        is_open = True
        while is_open:
            piece = _next_piece(pipe)
            for sink in sinks:
                sink(piece)
            is_open = bool(piece)

    return _in_background(read_all)


def drain_both(output: Stream, errors: Stream) -> list[threading.Thread]:
    """Reads a program's two pipes in the background, until they close."""
    if sys.platform == "win32":  # where a pipe cannot be asked whether it has anything
        return [drain(stream.pipe, stream.to_log, stream.to_reader) for stream in (output, errors)]
    selector = selectors.DefaultSelector()
    for stream in (output, errors):
        selector.register(stream.fileno(), selectors.EVENT_READ, data=stream)
    return [_in_background(lambda: _drain_in_order(selector, output, errors))]


def _drain_in_order(selector: selectors.BaseSelector, output: Stream, errors: Stream) -> None:
    """Keeps as much of the order of two pipes as can be known when both have filled before we come to read.

    The log gets the output first, so that a traceback stays at its end. The readers get first the pipe that was
    written to first, which is the order in which epoll and kqueue list them.
    """

    def ready(timeout: float | None) -> list[Stream]:
        return [key.data for key, _ in selector.select(timeout)]

    with selector:
        while selector.get_map():
            in_order = ready(timeout=None)
            pieces = {}
            if errors in in_order:
                pieces[errors] = _next_piece(errors.pipe)
            if output in in_order or output in ready(timeout=0):
                pieces[output] = _next_piece(output.pipe)
            ready(timeout=0)  # epoll forgets an emptied pipe's place in the order only when it is asked again

            for stream in reversed(pieces):
                stream.to_log(pieces[stream])
            for stream in dict.fromkeys([*in_order, *pieces]):
                stream.to_reader(pieces[stream])
                if not pieces[stream]:
                    selector.unregister(stream.fileno())


def _next_piece(pipe: IO[bytes] | None) -> bytes:
    assert pipe
    return pipe.read(PIECE_BYTES)


def _in_background(work: Callable[[], None]) -> threading.Thread:
    def run() -> None:
        with suppress(ValueError, OSError):  # a pipe is closed under us when its program is killed
            work()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread
