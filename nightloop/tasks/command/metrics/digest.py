"""What is worth keeping of a program's output, to read its other metrics from once it has ended."""

import re
import threading
from collections import OrderedDict, deque
from typing import NamedTuple

from nightloop.tasks.command.metrics.dicts import DictJoiner
from nightloop.tasks.command.metrics.lines import LineSplitter

LINES_OF_A_SHAPE = 8
MOST_LINES = 2000
MOST_CHARACTERS = 2**19
_DIGITS_AND_PADDING = b"0123456789 .#=>"
_BAR = re.compile("[\u2500-\u259f]+")
"""The characters that progress bars are drawn with."""


class KeptLine(NamedTuple):
    number: int
    is_error: bool
    """Whether it came on standard error."""
    text: str


class Digest:
    """The latest few lines of each *shape*, which is a line without its digits.

    A training repeats a few shapes, so this holds the last word on every name, however long ago that was printed.
    When there are too many shapes, the one that has not come for longest is forgotten.
    """

    def __init__(self) -> None:
        self._streams = {is_error: (LineSplitter(""), DictJoiner()) for is_error in (False, True)}
        self._by_shape: OrderedDict[tuple[bool, bytes], deque[KeptLine]] = OrderedDict()
        self._lines_seen = 0
        self._lines_kept = 0
        self._characters_kept = 0
        self._lock = threading.Lock()  # on Windows each stream is fed by a thread of its own

    def feed(self, piece: bytes, is_error: bool) -> None:
        """An empty piece ends the stream."""
        splitter, joiner = self._streams[is_error]
        with self._lock:
            for line in splitter.feed(piece):
                for text, is_rest in joiner.feed(*line):
                    self._keep(text, is_error, is_rest)
            if not piece:
                for text, is_rest in joiner.finish():
                    self._keep(text, is_error, is_rest)

    def lines(self) -> list[KeptLine]:
        """In the order in which they came."""
        with self._lock:
            return sorted(line for alike in self._by_shape.values() for line in alike)

    def _keep(self, text: str, is_error: bool, is_rest: bool) -> None:
        if is_rest:  # the end of a huge line, whose beginning has pushed out everything
            return
        shape = (is_error, _shape_of(text))
        alike = self._by_shape.setdefault(shape, deque())
        self._by_shape.move_to_end(shape)
        self._lines_seen += 1
        alike.append(KeptLine(self._lines_seen, is_error, text))
        self._lines_kept += 1
        self._characters_kept += len(text)

        if len(alike) > LINES_OF_A_SHAPE:
            self._forget(alike.popleft())
        while self._lines_kept > MOST_LINES or self._characters_kept > MOST_CHARACTERS:
            self._forget_the_stalest_line()

    def _forget_the_stalest_line(self) -> None:
        shape, alike = next(iter(self._by_shape.items()))
        self._forget(alike.popleft())
        if not alike:
            del self._by_shape[shape]

    def _forget(self, line: KeptLine) -> None:
        self._lines_kept -= 1
        self._characters_kept -= len(line.text)


def _shape_of(line: str) -> bytes:
    without_bars = line if line.isascii() else _BAR.sub("", line)
    return without_bars.encode().translate(None, _DIGITS_AND_PADDING)
