"""One run of the user's program in a view that is open: its words, its environment, its deadline and its score."""

import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from nightloop.config.placeholders import as_json
from nightloop.runs.capped_log import CappedLog, Stream, WholeLines, drain_both
from nightloop.runs.ledger.records import State
from nightloop.runs.secrets import Mask
from nightloop.runs.views.causes import complaint_in
from nightloop.search.pruning import length_of
from nightloop.system.processes import Keeper, keeping, killing_signal
from nightloop.tasks.command.command_line import command_line
from nightloop.tasks.command.isolation.project_view import ProjectView
from nightloop.tasks.command.job import CommandJob
from nightloop.tasks.command.libraries import search_path
from nightloop.tasks.command.metrics.readings import MetricError
from nightloop.tasks.command.reports import Reports
from nightloop.training.disturbance import DisturbanceDetector
from nightloop.training.job import HEARTBEAT_SECONDS, Outcome, Progress
from nightloop.units import format_duration

PAUSE_SECONDS = 1.0
"""A heartbeat that is later than this shows that we were stopped, and very likely the program too."""
CURVE_SECONDS = 10.0
"""The pause between two reports of the curve so far."""
_PYTHON_DEFAULTS = {"PYTHONUNBUFFERED": "1", "MLFLOW_DISABLE_TELEMETRY": "true"}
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
    """None if it was killed, at its deadline or because its curve was hopeless."""
    seconds: float
    disturbance: str | None
    estimate: float | None
    """If its curve was hopeless, the score that it was heading for."""


def run_program(
    job: CommandJob, view: ProjectView, log: CappedLog, mask: Mask
) -> Generator[Progress, None, tuple[Outcome, str | None]]:
    """Returns the outcome and, if the program ended by itself without a score, its last line."""
    with tempfile.TemporaryDirectory(prefix="nightloop-") as folder:  # a view hides our own folders
        provided = _provided(job, view, Path(folder, "params.json"))
        command = command_line(job, view, provided, environment_in(view, job, provided), scratch=Path(folder))
        launch = view.launch(command.words, command.environment)
        reports = Reports(job, view, mask, command.environment)
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
        with keeping(launch.command, launch.environment, cwd=launch.folder, **pipes) as keeper:
            output = Stream(keeper.stdout, to_log=WholeLines(log, mask).feed, to_reader=reports.feed_output)
            errors = Stream(keeper.stderr, to_log=WholeLines(log, mask).feed, to_reader=reports.feed_errors)
            readers = drain_both(output, errors)
            ending = yield from _await(job, keeper, log, reports)
            if ending.status is None:
                keeper.end()  # so that the pipes close, and an unfinished last line is logged
            for reader in readers:
                reader.join(job.grace)
        log.save()
        return _outcome(job, ending, reports, log)


def _outcome(job: CommandJob, ending: Ending, reports: Reports, log: CappedLog) -> tuple[Outcome, str | None]:
    if ending.disturbance and job.may_retry:
        return Outcome(State.FAILED, reason=ending.disturbance, machine_fault=True), None
    curve_source, curve = reports.curve()
    unscored = Outcome(State.FAILED, seconds=ending.seconds, curve=curve, curve_source=curve_source)
    if ending.estimate is not None:
        return _stopped_early(job, unscored, ending.estimate), None

    lines = log.last_lines()
    try:
        _require_success(job, ending.status, log)
        score = reports.score(sample=log.text())
    except MetricError as error:
        complaint = None if ending.status is None else "".join(lines[-1:])
        return replace(unscored, reason="\n".join([str(error), *lines])), complaint

    outcome = replace(
        unscored,
        state=State.DONE,
        score=score.value,
        score_source=score.source,
        reason=ending.disturbance,
        metrics=reports.metrics(),
    )
    if length_of(score.curve) > length_of(curve):  # from a place that cannot be watched while the program runs
        outcome = replace(outcome, curve=score.curve, curve_source="")
    return outcome, None


def _stopped_early(job: CommandJob, unscored: Outcome, estimate: float) -> Outcome:
    if math.isinf(estimate):
        return replace(unscored, reason=f"diverged: its first values of {job.task.metric} were not finite")
    reason = "hopeless"
    if unscored.curve:  # the kill may have come while the program was writing its result file anew
        reason += f": {job.task.metric} was {unscored.curve[-1].loss:.4g} after {length_of(unscored.curve)} values"
    return replace(unscored, state=State.PRUNED, reason=reason, estimate=estimate)


def _await(job: CommandJob, keeper: Keeper, log: CappedLog, reports: Reports) -> Generator[Progress, None, Ending]:
    """Yields heartbeats until the program ends, overruns its deadline, or shows that it is hopeless."""
    budget = job.budget.seconds
    awake = AwakeClock()
    deadline = budget + job.grace if budget else math.inf
    # A command may not want a whole core, so it is watched for pauses, and not by its CPU time.
    watch = DisturbanceDetector(budget, awake, cpu_share=1.0, slowdown=None) if budget else None
    estimate = None
    next_curve_at = CURVE_SECONDS
    while (status := _status(keeper)) is None and awake() <= deadline:
        if job.pruning:
            estimate = job.pruning.estimate_if_hopeless(*reports.curve_so_far(job.pruning.source))
            if estimate is not None:
                break
        log.save()
        if awake() < next_curve_at:
            yield Progress("running")
        else:
            next_curve_at = awake() + CURVE_SECONDS
            yield Progress("running", curve=reports.curve()[1])
    disturbance = watch.disturbance() if watch else None
    return Ending(status=status, seconds=awake(), disturbance=disturbance, estimate=estimate)


def _status(keeper: Keeper) -> int | None:
    with suppress(subprocess.TimeoutExpired):
        return keeper.wait(HEARTBEAT_SECONDS)
    return None


def _require_success(job: CommandJob, status: int | None, log: CappedLog) -> None:
    if status is None:
        raise MetricError(describe_timeout(job))
    if status:
        raise MetricError(describe_exit(status, log))


def describe_timeout(job: CommandJob) -> str:
    deadline = format_duration(job.budget.seconds or 0)
    return f"timed out: killed {format_duration(job.grace)} (budget.grace) after its {deadline}"


def describe_exit(status: int, log: CappedLog) -> str:
    """Name a keeper's exit status, and the exception that ended its program, or else the last line that it printed."""
    words = f"exit status {status}"
    signal_name = killing_signal(status)
    if signal_name:
        words += f" ({signal_name})"
    complaint = complaint_in(log.text(), was_killed=bool(signal_name)) or "".join(log.last_lines()[-1:])
    return f"{words}: {complaint}" if complaint else words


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
