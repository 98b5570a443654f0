"""All that one run of a program reports, in what it prints, in `task.result` and to W&B."""

import time
from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from nightloop.runs.capped_log import Sink
from nightloop.runs.ledger.records import Point
from nightloop.runs.secrets import Mask
from nightloop.search.pruning import length_of
from nightloop.system.change_time import change_time_ns
from nightloop.tasks.command.isolation.project_view import ProjectView
from nightloop.tasks.command.job import CommandJob
from nightloop.tasks.command.metrics.messages import Messages
from nightloop.tasks.command.metrics.others import OtherMetrics, plain_name
from nightloop.tasks.command.metrics.reader import Score
from nightloop.tasks.command.metrics.readings import MetricError
from nightloop.tasks.command.metrics.result_file import curve_in_file, metrics_in_file, read_result_file
from nightloop.tasks.command.metrics.streams import Printed
from nightloop.tasks.command.wandb.agent import CURVE_FILE
from nightloop.tasks.command.wandb.logged import LoggedCurve, logged_metrics, logged_score

FILE_TIME_LAG_NS = 10**8
"""A file's time lags the clock by up to a tick."""
# The values of `Trial.curve_source`, which are stored.
OUTPUT = "output"
ERRORS = "errors"
RESULT_FILE = "result"
WANDB = "wandb"


class Reports:
    """Is made just before the program starts, and is fed its streams."""

    def __init__(self, job: CommandJob, view: ProjectView, mask: Mask, environment: Mapping[str, str]) -> None:
        task = job.task
        self._job = job
        self._view = view
        self._logged = None if task.wandb is None else LoggedCurve(Path(environment[CURVE_FILE]))
        self._run_id = environment.get("WANDB_RUN_ID", "")
        self._began = time.time_ns()
        self._messages = Messages(name=task.metric, pattern=task.pattern, mask=mask)
        self._printed = Printed(task.metric, task.pattern, maximize=task.direction == "maximize")
        self._others = OtherMetrics(task.metric, task.constraints, mask, parameters=job.params)
        self.feed_output = _to_both(self._printed.output.feed, self._others.feed_output)
        self.feed_errors = _to_both(self._printed.errors.feed, self._others.feed_errors)

    def curve_so_far(self, source: str) -> tuple[list[Point], int]:
        """The values from one place, and how many it has given, those that are not finite included."""
        if source == RESULT_FILE:
            points = self._curve_in_file()[:-1]  # the last may be half written
            return points, length_of(points)
        if source == WANDB:
            curve = self._logged.so_far() if self._logged else None
        else:
            curve = (self._printed.output if source == OUTPUT else self._printed.errors).reader.curve
        return (curve.points(), curve.count) if curve else ([], 0)

    def curve(self) -> tuple[str, list[Point]]:
        """The place with the fullest curve of the metric, and that curve."""
        curves = {RESULT_FILE: self._curve_in_file(), WANDB: self.curve_so_far(WANDB)[0]}
        output, _ = self.curve_so_far(OUTPUT)
        if len(output) > 1:
            curves[OUTPUT] = output
        else:  # the epochs may have gone to a logger, and only the result to standard output
            curves |= {OUTPUT: output, ERRORS: self.curve_so_far(ERRORS)[0]}
        return max(curves.items(), key=lambda item: length_of(item[1]))

    def score(self, sample: str) -> Score:
        """`sample` is part of the log. Raises MetricError if there is no score."""
        task = self._job.task
        from_print = partial(self._printed.score, self._messages, sample)
        if task.result:
            name, path = self._result_file(task.result)
            return read_result_file(path, self._messages, where=f"in {name}")
        if task.wandb is not None and not task.pattern:
            return logged_score(self._view.written(), self._run_id, self._messages, otherwise=from_print)
        return from_print()

    def metrics(self) -> dict[str, float]:
        """The numbers beside the score of a run that has one. What is written or logged outranks what is printed."""
        task = self._job.task
        mask = self._messages.mask
        recorded: dict[str, float] = {}
        if task.wandb is not None:
            recorded |= logged_metrics(self._view.written(), self._run_id, mask)
        if task.result:
            _, path = self._result_file(task.result)
            recorded |= metrics_in_file(path, OtherMetrics(task.metric, task.constraints, mask))
        printed = {name: value for name, value in self._others.read().items() if name not in recorded}
        return {name: value for name, value in (recorded | printed).items() if self._is_news(name, value)}

    def _is_news(self, name: str, value: float) -> bool:
        """Whether it is neither the score, nor a parameter that the program only echoes."""
        if name in self._job.task.constraints:
            return name != self._job.task.metric
        given = [own for parameter, own in self._job.params.items() if plain_name(parameter) == plain_name(name)]
        return name != self._job.task.metric and value not in given

    def _curve_in_file(self) -> list[Point]:
        result = self._job.task.result
        if result:
            with suppress(MetricError, OSError):  # it may not be there yet, or be replaced while we read
                return curve_in_file(self._result_file(result)[1], self._messages)
        return []

    def _result_file(self, result: str) -> tuple[str, Path]:
        """The name and place of `task.result`, which has to be this run's work. `*` stands for a part that changes."""
        view = self._view
        path = view.locate(view.home / result)
        if path and path.is_file() and change_time_ns(path, path.stat()) >= self._began - FILE_TIME_LAG_NS:
            return result, path

        written = view.written()
        wanted = (self._job.tree.name_of(Path(result)) or result).replace("[", "[[]")
        matches = sorted(name for name in written if fnmatchcase(name, wanted))
        if len(matches) == 1:
            return matches[0], written[matches[0]]
        if matches:
            raise MetricError(f"it wrote both {matches[0]} and {matches[1]}. Make task.result match only one")
        namesakes = sorted(name for name in written if Path(name).name == Path(result).name)
        if namesakes:
            advice = "In task.result, write * for a part that changes"
            raise MetricError(f"it wrote no {result}, but {namesakes[0]}. {advice}")
        raise MetricError(f"it wrote no {result}")


def _to_both(first: Sink, second: Sink) -> Sink:
    def feed(piece: bytes) -> None:
        first(piece)
        second(piece)

    return feed
