"""The reader of one stream or file. It asks every format about every line, and keeps the last report."""

import math
import re
import time
from dataclasses import dataclass
from typing import Protocol

from nightloop.runs.ledger.records import Point
from nightloop.tasks.command.metrics.breakdowns import Breakdowns
from nightloop.tasks.command.metrics.columns import Columns
from nightloop.tasks.command.metrics.dicts import DictJoiner, Dicts
from nightloop.tasks.command.metrics.labels import Labels
from nightloop.tasks.command.metrics.lightning import Lightning
from nightloop.tasks.command.metrics.lines import LineSplitter
from nightloop.tasks.command.metrics.messages import Messages
from nightloop.tasks.command.metrics.pattern import Pattern
from nightloop.tasks.command.metrics.readings import Certainty, MetricError, Reading, Report, distinct, joined
from nightloop.tasks.command.metrics.rows import Rows
from nightloop.tasks.command.metrics.stable_baselines import StableBaselines
from nightloop.tasks.command.metrics.ultralytics import Ultralytics

MOST_POINTS = 1000
_NOT_FINITE = re.compile(r"(?i)[-+]?(?:nan|inf)")
_CANNOT_REPLACE = {
    Certainty.LOOSE: [Certainty.STATED],
    Certainty.ASIDE: [Certainty.STATED, Certainty.RUNNING, Certainty.LOOSE],
}
"""A report replaces all earlier ones but these, with which it has to agree."""


class Format(Protocol):
    """The way in which one library prints. It gets the lines in order, and goes before the general formats."""

    def read(self, line: str) -> Report | None: ...


@dataclass(frozen=True)
class Score:
    """A trial's score, with the values before it and a sentence that shows where it was read."""

    value: float
    curve: list[Point]
    source: str


class Curve:
    """The values so far, thinned evenly so that at most about `MOST_POINTS` are kept."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self.count = 0
        """How many values there have been, whether or not they were finite."""
        self._stride = 1
        self._kept: list[Point] = []
        self._latest: Point | None = None

    def add(self, value: float) -> None:
        if math.isfinite(value):
            self._add_point(Point(self.count, time.monotonic() - self._began, value))
        self.count += 1

    def _add_point(self, point: Point) -> None:
        if self.count % self._stride == 0:
            self._kept.append(point)
        if len(self._kept) > MOST_POINTS:
            self._kept = self._kept[::2]
            self._stride *= 2
        self._latest = point

    def points(self) -> list[Point]:
        if self._latest is None or self._latest is self._kept[-1]:
            return list(self._kept)
        return [*self._kept, self._latest]


class MetricReader:
    """Takes a stream in pieces of any size, in bounded memory."""

    def __init__(self, name: str, pattern: str | None = None) -> None:
        self._splitter = LineSplitter(name)
        self._joiner = DictJoiner()
        self._pattern = Pattern(pattern) if pattern else None
        self._labels = Labels(name)
        self._breakdowns = Breakdowns(name)
        self._dicts = Dicts(name)
        self._rows = Rows(name)
        self._columns = Columns(name)
        self._libraries: list[Format] = [Lightning(name), StableBaselines(name), Ultralytics(name)]
        self._of_this_line: Report | None = None
        """What the earlier parts of a very long line said."""
        self._standing: dict[Certainty, Report] = {}
        """The last report, after the earlier ones that it cannot replace."""
        self.refusal: MetricError | None = None
        self.last: Report | None = None
        self.curve = Curve()

    @property
    def has_found_anything(self) -> bool:
        return bool(self.last or self.refusal)

    def feed(self, piece: bytes) -> None:
        """An empty piece ends the stream."""
        if self._pattern:
            self._match(self._pattern, piece)
            return
        for line in self._splitter.feed(piece):
            for text, is_rest in self._joiner.feed(*line):
                self._read(text, is_rest)
        if not piece:
            for text, is_rest in self._joiner.finish():
                self._read(text, is_rest)
            self.note(self._columns.finish())

    def note(self, report: Report | None) -> None:
        """Makes a report the last one, unless it only goes over what is known."""
        if report is None or self._adds_nothing(report):
            return
        stronger = _CANNOT_REPLACE.get(report.certainty, [])
        self._standing = {certainty: kept for certainty, kept in self._standing.items() if certainty in stronger}
        self._standing[report.certainty] = report
        self._extend_curve(report)
        self.last = report

    def reading(self, messages: Messages, where: str) -> Reading:
        """The one reading that is the score. There has to be a report."""
        if self.refusal:
            raise self.refusal
        assert self.last
        if self.last.error:
            raise messages.reported_error(self.last, where)
        readings = [reading for report in self._standing.values() for reading in report.readings]
        if len(self.last.readings) > 1:
            raise messages.disagreement(self.last.readings, where)
        if readings[-1].value is None:
            raise messages.no_number(readings[-1], where)
        is_split = any(len(report.readings) > 1 for report in self._standing.values())
        if is_split or not all(reading.agrees_with(readings[0]) for reading in readings):
            raise messages.disagreement(distinct(readings), where)
        return readings[0]

    def score(self, messages: Messages, where: str) -> Score:
        reading = self.reading(messages, where)
        assert reading.value is not None
        return Score(value=reading.value, curve=self.curve.points(), source=messages.source(reading, where))

    def _extend_curve(self, report: Report) -> None:
        for value in report.history:
            self.curve.add(value)
        if len(report.readings) > 1:
            return
        reading = report.readings[0]
        if self.last and self.last.readings[0].text == reading.text:
            is_redrawn = report.certainty is Certainty.RUNNING
            is_quoted = report.certainty is not self.last.certainty  # as in `loss 0.3 is the best so far`
            if is_redrawn or is_quoted:
                return
        if reading.value is not None:
            self.curve.add(reading.value)
        elif _NOT_FINITE.match(reading.text):
            self.curve.add(math.nan)

    def _match(self, pattern: Pattern, piece: bytes) -> None:
        if self.refusal:
            return
        try:
            for line, is_rest in self._splitter.feed(piece):
                self._note_part(pattern.read(line), is_rest)
        except MetricError as refusal:  # raised here, it would end the thread that keeps the pipe from filling
            self.refusal = refusal

    def _read(self, line: str, is_rest: bool) -> None:
        in_column = self._columns.read(line)
        for library in self._libraries:
            if report := library.read(line):
                self.note(report)
                return
        self.note(in_column)
        in_dicts, outside = self._dicts.read(line)
        in_text = self._breakdowns.gather(outside, self._rows.read(outside) or self._labels.read(outside))
        self._note_part(joined(in_text, in_dicts), is_rest)

    def _note_part(self, report: Report | None, is_rest: bool) -> None:
        self._of_this_line = joined(self._of_this_line, report) if is_rest else report
        if report:
            self.note(self._of_this_line)

    def _adds_nothing(self, report: Report) -> bool:
        """Whether it breaks the score down by class, or lists every epoch's value and ends with the last one's."""
        if self.last is None:
            return False
        if report.certainty is Certainty.BREAKDOWN:
            return self.last.certainty in (Certainty.STATED, Certainty.LOOSE)
        last_item = report.readings[0].last_item
        if last_item is None or len(report.readings) > 1 or report.error:
            return False
        return last_item.agrees_with(self.last.readings[0])
