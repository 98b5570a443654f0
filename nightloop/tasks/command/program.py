"""One run of the user's program in a view that is open: its words, its environment, its deadline and its score."""

import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from nightloop.config.placeholders import as_json
from nightloop.runs.capped_log import CappedLog, Stream, WholeLines, drain_both
from nightloop.runs.code.tree import Tree
from nightloop.runs.ledger.records import State
from nightloop.runs.secrets import Mask
from nightloop.system.change_time import change_time_ns
from nightloop.system.processes import Keeper, keeping, killing_signal
from nightloop.tasks.command.command_line import command_line
from nightloop.tasks.command.isolation.project_view import ProjectView
from nightloop.tasks.command.job import CommandJob
from nightloop.tasks.command.libraries import search_path
from nightloop.tasks.command.metrics.messages import Messages
from nightloop.tasks.command.metrics.reader import Score
from nightloop.tasks.command.metrics.readings import MetricError
from nightloop.tasks.command.metrics.result_file import read_result_file
from nightloop.tasks.command.metrics.streams import Printed
from nightloop.tasks.command.wandb.logged import logged_score
from nightloop.training.disturbance import DisturbanceDetector
from nightloop.training.job import HEARTBEAT_SECONDS, Outcome, Progress
from nightloop.units import format_duration

FILE_TIME_LAG_NS = 10**8
"""A file's time lags the clock by up to a tick."""
PAUSE_SECONDS = 1.0
"""A heartbeat that is later than this shows that we were stopped, and very likely the program too."""
_PYTHON_DEFAULTS = {"PYTHONUNBUFFERED": "1"}
if sys.platform == "win32":  # or a script that prints well in a terminal would crash on a character, in a pipe
    _PYTHON_DEFAULTS["PYTHONIOENCODING"] = "utf-8"


class AwakeClock:
    """A clock of the seconds since it was made, less the pauses. It has to be read at every heartbeat."""

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self._seconds = 0.0

    def __call__(self) -> float:
        now = time.monotonic()
        gap = now - self._read_at
        self._seconds += HEARTBEAT_SECONDS if gap > HEARTBEAT_SECONDS + PAUSE_SECONDS else gap
        self._read_at = now
        return self._seconds


@dataclass(frozen=True)
class Ending:
    """How a run of the program ended."""

    status: int | None
    """None if it was killed at its deadline."""
    seconds: float
    disturbance: str | None


def run_program(
    job: CommandJob, view: ProjectView, log: CappedLog, mask: Mask
) -> Generator[Progress, None, tuple[Outcome, str | None]]:
    """Returns the outcome and, if the program ended by itself without a score, its last line."""
    printed = Printed(job.task.metric, job.task.pattern, maximize=job.task.direction == "maximize")
    began = time.time_ns()
    with tempfile.TemporaryDirectory(prefix="nightloop-") as folder:  # a view hides our own folders
        provided = _provided(job, view, Path(folder, "params.json"))
        command = command_line(job, view, provided, environment_in(view, job, provided), scratch=Path(folder))
        launch = view.launch(command.words, command.environment)
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
        with keeping(launch.command, launch.environment, cwd=launch.folder, **pipes) as keeper:
            output = Stream(keeper.stdout, to_log=WholeLines(log, mask).feed, to_reader=printed.output.feed)
            errors = Stream(keeper.stderr, to_log=WholeLines(log, mask).feed, to_reader=printed.errors.feed)
            readers = drain_both(output, errors)
            ending = yield from _await(job, keeper, log)
            if ending.status is None:
                keeper.end()  # so that the pipes close, and an unfinished last line is logged
            for reader in readers:
                reader.join(job.grace)
    log.save()
    if ending.disturbance and job.may_retry:
        return Outcome(State.FAILED, reason=ending.disturbance, machine_fault=True), None
    lines = log.last_lines()
    messages = Messages(name=job.task.metric, pattern=job.task.pattern, mask=mask)
    try:
        _require_success(job, ending.status, lines)
        if job.task.result:
            score = _written_score(job.task.result, job.tree, view, began, messages)
        elif job.task.wandb is not None and not job.task.pattern:
            from_print = partial(printed.score, messages, sample=log.text())
            score = logged_score(view.written(), command.environment["WANDB_RUN_ID"], messages, otherwise=from_print)
        else:
            score = printed.score(messages, sample=log.text())
    except MetricError as error:
        reason = "\n".join([str(error), *lines])
        failure = Outcome(State.FAILED, reason=reason, seconds=ending.seconds, curve=printed.curve())
        complaint = None if ending.status is None else "".join(lines[-1:])
        return failure, complaint
    outcome = Outcome(
        State.DONE,
        score=score.value,
        score_source=score.source,
        reason=ending.disturbance,
        seconds=ending.seconds,
        curve=max(score.curve, printed.curve(), key=len),
    )
    return outcome, None


def _await(job: CommandJob, keeper: Keeper, log: CappedLog) -> Generator[Progress, None, Ending]:
    """Yields heartbeats until the program ends, or overruns its deadline."""
    budget = job.budget.seconds
    awake = AwakeClock()
    deadline = budget + job.grace if budget else math.inf
    # A command may not want a whole core, so it is watched for pauses, and not by its CPU time.
    watch = DisturbanceDetector(budget, awake, cpu_share=1.0, slowdown=None) if budget else None
    while (status := _status(keeper)) is None and awake() <= deadline:
        log.save()
        yield Progress("running")
    return Ending(status=status, seconds=awake(), disturbance=watch.disturbance() if watch else None)


def _status(keeper: Keeper) -> int | None:
    with suppress(subprocess.TimeoutExpired):
        return keeper.wait(HEARTBEAT_SECONDS)
    return None


def _require_success(job: CommandJob, status: int | None, lines: list[str]) -> None:
    if status is None:
        raise MetricError(describe_timeout(job))
    if status:
        raise MetricError(describe_exit(status, lines))


def describe_timeout(job: CommandJob) -> str:
    deadline = format_duration(job.budget.seconds or 0)
    return f"timed out: killed {format_duration(job.grace)} (budget.grace) after its {deadline}"


def describe_exit(status: int, lines: list[str]) -> str:
    """Name a keeper's exit status, and the last of the lines that its program printed."""
    words = f"exit status {status}"
    if signal_name := killing_signal(status):
        words += f" ({signal_name})"
    return f"{words}: {lines[-1]}" if lines else words


def _written_score(result: str, tree: Tree, view: ProjectView, began: int, messages: Messages) -> Score:
    """The score in `task.result`, which has to be this run's work. A `*` in it stands for a part that changes."""
    path = view.locate(view.home / result)
    if path and path.is_file() and change_time_ns(path, path.stat()) >= began - FILE_TIME_LAG_NS:
        return read_result_file(path, messages, where=f"in {result}")

    written = view.written()
    wanted = (tree.name_of(Path(result)) or result).replace("[", "[[]")
    matches = sorted(name for name in written if fnmatchcase(name, wanted))
    if len(matches) == 1:
        return read_result_file(written[matches[0]], messages, where=f"in {matches[0]}")
    if matches:
        raise MetricError(f"it wrote both {matches[0]} and {matches[1]}. Make task.result match only one")
    namesakes = sorted(name for name in written if Path(name).name == Path(result).name)
    if namesakes:
        raise MetricError(f"it wrote no {result}, but {namesakes[0]}. In task.result, write * for a part that changes")
    raise MetricError(f"it wrote no {result}")


def _provided(job: CommandJob, view: ProjectView, params_file: Path) -> dict[str, str]:
    """The values of the placeholders that are no parameters."""
    seconds = job.budget.seconds
    params = view.redirect(as_json(job.params))
    params_file.write_text(params)
    budget = "" if seconds is None else str(seconds).removesuffix(".0")
    return {
        "seed": str(job.seed),
        "trial_dir": str(view.home),
        "params": params,
        "params_file": str(params_file),
        "budget": budget,
    }


def environment_in(view: ProjectView, job: CommandJob, provided: dict[str, str]) -> dict[str, str]:
    """The program's environment. `provided` has the values of the placeholders that are variables too."""
    given = {**_PYTHON_DEFAULTS, **job.environment, **job.task.env}
    given["PATH"] = search_path(given)
    environment = {name: value if name == "HOME" else view.redirect(value) for name, value in given.items()}
    names = {"SEED": "seed", "BUDGET_S": "budget", "PARAMS": "params", "TRIAL_DIR": "trial_dir"}
    ours = {f"NIGHTLOOP_{variable}": provided[name] for variable, name in names.items() if provided.get(name)}
    return environment | ours | {"PWD": str(view.home)}
