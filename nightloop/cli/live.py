"""Shows a running search: a line for each finished trial and, on a terminal, a panel of those that are running."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich.console import Group
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from nightloop.cli.output import console, progress_console, table
from nightloop.cli.trial_notes import trial_note
from nightloop.orchestrator.commands.forecast import describe_ladder
from nightloop.orchestrator.engine.status import EngineStatus, WorkerStatus
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Role, Ruling, Trial
from nightloop.runs.views.format import (
    best_baseline,
    cautions,
    describe_verdict,
    format_metrics,
)
from nightloop.runs.views.leaderboard import row_of
from nightloop.runs.views.scores import ScoreWriter
from nightloop.units import compact, format_duration

BAR_CELLS = 20
RUNG_WIDTH = 6
INDENT = " " * 7
"""Sets a line under the names of the trials, past their numbers."""
_PANEL_HEADERS = (">trial", "name", "proposer", "budget", ">loss", ">tokens/s", "now")


class LiveDisplay:
    """The engine's `Display` in a terminal or a log. It remembers what it has said, so as to say nothing twice."""

    def __init__(self, live: Live) -> None:
        self._live = live
        self._has_introduced = False
        self._warned: set[str] = set()
        self._closed_verdicts: int | None = None
        """How many there were at the last update. Those of earlier runs are not announced."""

    def phase(self, text: str) -> None:
        self._live.update(Spinner("dots", Text(text)))

    def tell(self, text: str) -> None:
        self._say(text, "yellow")

    def update(self, status: EngineStatus, finished: Sequence[Trial]) -> None:
        if not self._has_introduced:
            if status.hardware is None:
                return  # no worker has started, so there is nothing to show yet
            self._introduce(status)
        history = status.history
        for hardware in status.unused_hardware:
            self._warn_once(f"{hardware} stays idle: in equal time it cannot be ranked with {history.hardware_key}.")
        for trial in finished:
            self._announce_trial(status, trial)
        self._announce_verdicts(history)
        if finished:
            for subject, caution in cautions(history).items():
                if subject != "Budget":  # every ladder begins with short trials alone
                    self._warn_once(caution)
        if self._live.console.is_terminal:
            self._live.update(_panel(status))

    def _introduce(self, status: EngineStatus) -> None:
        self._has_introduced = True
        self._say(f"{status.config.name}: {status.config.goal}", style="bold")
        setup = f"{_describe_workers(status)}, {_describe_budget(status)}."
        if self._live.console.is_terminal:
            setup += " Ctrl-C stops."
        self._say(setup)
        if status.searches_parameters and status.config.budget.is_ladder:
            self._say(describe_ladder(status.config, status.history, status.metadata, status.limits))
        if status.metadata.wiring:
            self._say(f"Wiring: {status.metadata.wiring}.")

    def _announce_trial(self, status: EngineStatus, trial: Trial) -> None:
        history = status.history
        candidate = history.candidates[trial.candidate]
        scores = ScoreWriter(history)
        result = scores.of_trial(trial)
        rung = history.at(trial.budget)
        style = None
        if trial.pruned:
            style = "dim"
        elif not trial.sound:
            style = "red"
        elif rung.is_infeasible(candidate.id):
            style = "yellow"
        elif candidate is rung.leader():
            style = "green"
            result += "*"
        note = trial_note(history, scores, trial)
        subject = f"{trial.id:>5}  {candidate.name:<23} {trial.proposer:<7} {_rung_column(status, trial)}"
        self._say(f"{subject}{result:<8} {note}".rstrip(), style)
        source = status.first_score_source
        if source and source.trial == trial.id:
            self._say(INDENT + source.text)
            if trial.metrics:
                self._say(f"{INDENT}Also recorded: {format_metrics(trial.metrics)}")

    def _announce_verdicts(self, history: History) -> None:
        closed = [verdict for verdict in history.verdicts if verdict.ruling is not Ruling.OPEN]
        if self._closed_verdicts is not None and not _is_a_comparison(history):  # its champion would mean nothing
            for verdict in closed[self._closed_verdicts :]:
                style = "bold green" if verdict.ruling.crowns else "bold"
                self._say(INDENT + describe_verdict(history, verdict), style)
        self._closed_verdicts = len(closed)

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self.tell(text)

    def _say(self, text: str, style: str | None = None) -> None:
        self._live.console.print(text, style=style, soft_wrap=True)


@contextmanager
def live_display(aside: bool = False) -> Iterator[LiveDisplay]:
    """Open a display. With `aside` it is on standard error, so that standard output is kept for the results."""
    where = progress_console if aside else console
    with Live(console=where, transient=True, refresh_per_second=2) as live:
        yield LiveDisplay(live)


def _describe_workers(status: EngineStatus) -> str:
    assert status.hardware is not None
    device = status.hardware["device"]
    if "precision" in status.hardware:
        device += f" ({status.hardware['precision']})"
    address = status.config.workers.address
    if address == "local":
        return f"{status.worker_count} x {device}"
    return f"{address}: {device}"


def _describe_budget(status: EngineStatus) -> str:
    budget = status.config.budget
    if budget.final_rung is None:
        return "no deadline"
    longest = f"{budget.describe(budget.final_rung)} a trial"
    return f"up to {longest}" if _has_several_rungs(status) else longest


def _has_several_rungs(status: EngineStatus) -> bool:
    return status.config.budget.is_ladder and not _is_a_comparison(status.history)


def _is_a_comparison(history: History) -> bool:
    return history.trials_by_proposer[Role.COMPARE] > 0


def _rung_column(status: EngineStatus, trial: Trial) -> str:
    """A trial's budget and a gap, in a fixed width. It is empty if every trial has the same."""
    if not (trial.budget and _has_several_rungs(status)):
        return ""
    rung = format_duration(trial.budget) if status.config.budget.is_timed else compact(trial.budget)
    return f"{rung:>{RUNG_WIDTH}}  "


def _panel(status: EngineStatus) -> Group:
    workers = table(_PANEL_HEADERS, [_worker_cells(status, worker) for worker in status.workers])
    return Group(Text(), workers, Text(_summary(status), style="bold"))


def _worker_cells(status: EngineStatus, worker: WorkerStatus) -> list[object]:
    if worker.trial is None:
        return [None, None, None, None, None, None, worker.phase]
    trial = status.history.trials[worker.trial]
    cells: list[object] = [trial.id, status.history.candidates[trial.candidate].name, trial.proposer]
    budget = status.budget.at(trial.budget)
    rung = _rung_column(status, trial)
    point = worker.last_point
    if point:
        bar = rung + _bar(budget.used(point.tokens, point.seconds))
        return [*cells, bar, f"{point.loss:.3f}", compact(point.tokens / point.seconds), worker.phase]
    if worker.phase == "running":  # a command, of which we know only how long it has run
        bar = rung + _bar(budget.used(0, worker.seconds))
        return [*cells, bar, None, None, f"running for {format_duration(int(worker.seconds))}"]
    return [*cells, rung + _bar(0), None, None, worker.phase]


def _bar(share: float) -> str:
    filled = min(BAR_CELLS, round(BAR_CELLS * share))
    return ("━" * filled).ljust(BAR_CELLS, "·")


def _summary(status: EngineStatus) -> str:
    history = status.history
    trials = str(history.finished)
    if math.isfinite(status.limits.trials):
        trials += f" of {status.limits.trials}"
    elapsed = format_duration(int(status.elapsed))
    if math.isfinite(status.limits.seconds):
        elapsed += f" of {format_duration(status.limits.seconds)}"
    parts = [f"{trials} trials", elapsed]
    champion = history.champion()
    row = champion and row_of(history, champion)
    if row and row.standing.is_ranked:
        parts.append(f"champion {row.name} {ScoreWriter(history).of_row(row)}")
    elif row:
        parts.append(f"champion {row.name} to be measured again")
    elif history.why_no_final_score():
        parts.append("no champion yet")
    if status.metadata.baselines:
        parts.append(best_baseline(status.metadata.baselines))
    return " | ".join(parts)
