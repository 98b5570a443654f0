"""The score among what a program prints, on standard output or standard error."""

import re
from collections.abc import Iterator
from itertools import count

from nightloop.tasks.command.metrics.lines import LINE_ENDS
from nightloop.tasks.command.metrics.messages import Messages
from nightloop.tasks.command.metrics.reader import MetricReader, Score
from nightloop.tasks.command.metrics.readings import NO_NUMBER, Certainty, Reading, Report, read_value

ON_OUTPUT = "on standard output"
ON_ERRORS = "on standard error"
ON_EITHER = "on standard output or standard error"
ON_BOTH = "on standard output and standard error"


class TimedReader:
    """The reader of one stream, which notes when its news came, on a clock that it shares with the other's."""

    def __init__(self, reader: MetricReader, clock: Iterator[int]) -> None:
        self.reader = reader
        self._clock = clock
        self._now = 0
        self.reported_at = 0
        self.changed_at = 0
        """When the last value first came. A progress bar that is only drawn again is no news."""

    def feed(self, piece: bytes) -> None:
        """An empty piece ends the stream."""
        if piece[:1] in LINE_ENDS:  # it ends a line that was printed earlier, as a progress bar's is
            self._feed(piece[:1])
            piece = piece[1:]
        if piece:
            self._now = next(self._clock)
            self._feed(piece)

    def _feed(self, piece: bytes) -> None:
        before = self.reader.last
        self.reader.feed(piece)
        if self.reader.last is not before:
            self.reported_at = self._now
        if _values(self.reader.last) != _values(before):
            self.changed_at = self._now


class Printed:
    """Reads both streams of a program."""

    def __init__(self, name: str, pattern: str | None, maximize: bool) -> None:
        self._best = max if maximize else min
        clock = count(1)
        self.output = TimedReader(MetricReader(name, pattern), clock)
        self.errors = TimedReader(MetricReader(name, pattern), clock)

    def score(self, messages: Messages, sample: str) -> Score:
        """Standard output's, unless a different value came later on standard error. `sample` is part of the log."""
        output = self.output.reader
        errors = self.errors.reader
        if not output.has_found_anything:
            if not errors.has_found_anything:
                raise messages.not_found(ON_EITHER, sample)
            return errors.score(messages, ON_ERRORS)
        if errors.refusal:
            raise errors.refusal
        if errors.last is None or self.errors.changed_at < self.output.reported_at or output.refusal:
            return output.score(messages, ON_OUTPUT)
        if messages.pattern:
            return errors.score(messages, ON_ERRORS)

        printed = output.reading(messages, ON_OUTPUT)
        agrees = all(map(printed.agrees_with, errors.last.readings))
        if _is_a_rival(errors.last) and not agrees and not self._sums_up(printed):
            raise messages.disagreement([printed, *errors.last.readings], ON_BOTH)
        return output.score(messages, ON_OUTPUT)

    def _sums_up(self, printed: Reading) -> bool:
        """Whether it came last, to judge by what it says. The pipes' order is unsure for lines of one instant."""
        if "final" in printed.line.lower():
            return True
        logged = [point.loss for point in self.errors.reader.curve.points()]
        return bool(logged) and printed.agrees_with(read_value(repr(self._best(logged))))


def _values(report: Report | None) -> list[float | None]:
    return [reading.value for reading in report.readings] if report else []


def _is_a_rival(report: Report) -> bool:
    """Whether it really gives the metric. A warning that quotes `f(loss=loss)` does not."""
    if report.certainty in (Certainty.ASIDE, Certainty.BREAKDOWN):
        return False
    return any(reading.value is not None or re.match(NO_NUMBER, reading.text) for reading in report.readings)
