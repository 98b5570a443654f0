"""What every format gives: readings of the metric, gathered into reports."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import chain

MOST_READINGS = 6
"""A report keeps this many different values. More would not tell the user anything."""
SHOWN_CHARACTERS = 40

NUMBER = r"[-+]?(?:[0-9]++(?:\.[0-9]++)?|\.[0-9]++)(?:\.?[eE][-+]?[0-9]++)?"
NO_NUMBER = r"(?i:[-+]?(?:nan|inf|infinity)|none|null|n/a)\b"
WRAPPER = r"(?:[\w.]++\()?"
"""The start of `tensor(0.25)` or `np.float32(0.25)`."""
_FRACTION = r"[0-9]++ ?/ ?[0-9]++"
_SPACED_THOUSANDS = r"[-+]?[0-9]{1,3}(?:[\u00a0\u202f][0-9]{3}|(?: [0-9]{3})+,[0-9])"
_VALUE = re.compile(rf"""{WRAPPER}["']?(?!{_SPACED_THOUSANDS})({_FRACTION}|{NUMBER})(?!\w|[.,:/-][0-9])""")
"""It does not match the start of `12ms`, `1,5`, `1 100,5` or `1.2.3`."""
_LIST = re.compile(rf"{WRAPPER}\[([^\[\]]*+)\]")


class MetricError(Exception):
    """A trial has no score, for the reason given."""


@dataclass(slots=True)
class Reading:
    """One value that a program gave for the metric."""

    text: str
    value: float | None
    """None if the text is not one finite number."""
    line: str
    label: str = ""
    """What tells it from the other readings of its report, such as a row's name."""
    last_item: "Reading | None" = None
    """The end of the list, if the text is a list of several values."""

    def agrees_with(self, other: "Reading") -> bool:
        """Whether the two can be the same number, printed with more or fewer digits."""
        if self.value is None or other.value is None:
            return False
        rounding = max(_rounding_error(self.text), _rounding_error(other.text))
        return math.isclose(self.value, other.value, abs_tol=rounding)


class Certainty(Enum):
    """How sure it is that a report gives the metric. The reader weighs a report against earlier ones by this."""

    STATED = auto()
    """`NAME: value`, a key of a dict, or a table with borders."""
    RUNNING = auto()
    """A progress bar or a batch's line, which any later summary replaces."""
    LOOSE = auto()
    """Only spaces or commas tie the value to the name, as they might in a sentence."""
    ASIDE = auto()
    """The line seems to be about something else, such as the training split or the best epoch."""
    BREAKDOWN = auto()
    """A table with a row for each class or fold."""


@dataclass(slots=True)
class Report:
    """The readings that a program gave in one go: in a line, a dict or a table. They have to agree."""

    readings: list[Reading]
    certainty: Certainty = Certainty.STATED
    history: Sequence[float] = ()
    """The values of earlier epochs, where a dict lists those too."""
    error: str | None = None
    """What the report itself says went wrong."""


class Groups:
    """The latest readings of each class, fold or section, in bounded memory."""

    def __init__(self) -> None:
        self._by_label: dict[str, list[Reading]] = {}

    def __len__(self) -> int:
        return len(self._by_label)

    def put(self, label: str, readings: list[Reading]) -> None:
        if label in self._by_label or len(self) < MOST_READINGS:
            self._by_label[label] = readings
        elif len(self.readings()) == 1:  # one more place is kept for the first that differs
            self._by_label[""] = readings

    def readings(self) -> list[Reading]:
        return distinct(chain.from_iterable(self._by_label.values()))


def read_value(line: str, start: int = 0, label: str = "") -> Reading:
    """The value that begins at that place of the line."""
    if number := _VALUE.match(line, start):
        return Reading(text=number[1], value=_finite(number[1]), line=line, label=label)
    listed = _LIST.match(line, start)
    text = line[start : start + SHOWN_CHARACTERS]
    if not listed:
        text = text.partition(", ")[0]
    unreadable = Reading(text=text, value=None, line=line, label=label)
    items = listed[1].replace(",", " ").rsplit(maxsplit=1) if listed else []
    if items and (number := _VALUE.match(items[-1])):
        last_item = Reading(text=number[1], value=_finite(number[1]), line=line, label=label)
        if len(items) == 1:
            return last_item
        unreadable.last_item = last_item
    return unreadable


def read_cell(cell: str, line: str, label: str = "") -> Reading:
    """The value in a part of the line, whatever follows that part."""
    reading = read_value(cell, label=label)
    reading.line = line
    return reading


def joined(earlier: Report | None, later: Report | None) -> Report | None:
    """One report from two parts of a line."""
    if earlier is None or later is None:
        return earlier or later
    readings = distinct(earlier.readings + later.readings)
    return Report(readings, certainty=later.certainty, error=earlier.error or later.error)


def distinct(readings: Iterable[Reading]) -> list[Reading]:
    """One reading for each of the first few values."""
    by_value: dict[float | None, Reading] = {}
    for reading in readings:
        by_value.setdefault(reading.value, reading)
        if len(by_value) == MOST_READINGS:
            break
    return list(by_value.values())


def _finite(text: str) -> float | None:
    numerator, slash, denominator = text.partition("/")
    value = float(numerator)
    if slash:
        total = float(denominator)
        if total == 0 or value > total:  # so it is no count of right answers
            return None
        value /= total
    return value if math.isfinite(value) else None


def _rounding_error(text: str) -> float:
    """Half a unit of the last digit. A whole number or a fraction is exact."""
    digits, _, exponent = text.lower().partition("e")
    _, point, decimals = digits.partition(".")
    if not point:
        return 0.0
    return float(f"0.{'0' * len(decimals)}5000001e{exponent or 0}")
