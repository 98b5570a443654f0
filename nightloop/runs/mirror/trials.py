"""Copies a search from the ledger to MLflow: a run for each candidate, and beneath it exactly one for each trial."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from filelock import FileLock

from nightloop.runs.ledger.ledger import Ledger
from nightloop.runs.ledger.records import Point, State, Trial
from nightloop.runs.mirror.adoption import adopt_script_runs
from nightloop.runs.mirror.client import connect, open_experiment
from nightloop.runs.mirror.names import (
    FIRST_POINT_TAG,
    KIND_TAG,
    ORDER_TAG,
    SCRIPT_RUN_TAG,
    STANDING_TAG,
    WITHDRAWN_TAG,
    Kind,
)
from nightloop.runs.mirror.order import order_labels
from nightloop.runs.mirror.own_store import OwnStore
from nightloop.runs.mirror.run_contents import RunContents, first_point, start_of
from nightloop.runs.mirror.running import Curves
from nightloop.runs.mirror.runs import RunWriter
from nightloop.runs.mirror.script_runs import read_script_runs
from nightloop.runs.mirror.standings import CHAMPION_MARK, Summary, summaries
from nightloop.runs.mirror.store import NAME_TAG, PARENT_TAG, RUNNING, ClientStore, Store, StoredRun
from nightloop.runs.mirror.view import View, save_view, view_of
from nightloop.runs.views.leaderboard import Standing
from nightloop.runs.workspace import Workspace

OnProgress = Callable[[int, int], None]
"""Is told how many trials of a pass have been brought up to date, and how many it has in all."""


class _TrialKey(NamedTuple):
    """What a trial's run is known by. The number is not enough: a restored or copied search gives it out again."""

    trial: int
    started: int


class _Change(NamedTuple):
    """A candidate whose runs may be out of date, with the label of its place in the table."""

    summary: Summary
    order: str


class Mirror:
    """Keeps MLflow's copy of one search up to date.

    It stores nothing of its own, and learns from MLflow what is there. After it has raised, it may be wrong about
    that, and a new one has to take its place.
    """

    def __init__(self, workspace: Workspace, ledger: Ledger) -> None:
        self._workspace = workspace
        self._ledger = ledger
        self._search_id = ledger.metadata().search_id
        self._client = connect(workspace)
        self._experiment = open_experiment(self._client, workspace)
        self._store: Store = ClientStore(self._client, self._experiment)
        if not workspace.config.tracking_uri:
            self._store = OwnStore(workspace.mlflow, self._experiment, workspace.search / "artifacts")
        self._writer = RunWriter(self._store)
        self._contents = RunContents(workspace, ledger)

        self._candidate_runs: dict[str, StoredRun] = {}
        self._trial_runs: dict[_TrialKey, StoredRun] = {}
        self._script_runs: dict[str, dict[str, StoredRun]] = defaultdict(dict)
        """By the candidate, and then by the id that the program's store gave the run."""
        self._to_withdraw: list[StoredRun] = []
        for run in self._store.runs_of(self._search_id):
            self._note_existing(run)

        self._mirrored: dict[str, _Change] = {}
        """Each candidate as it was when its runs were last made right."""
        self._last_steps: dict[str, int] = {}
        """For the run of a running trial, the step of the last point that it has been given."""
        self._last_state: tuple[int, frozenset[int]] | None = None
        self._view: View | None = None

    @property
    def shows_running(self) -> bool:
        """Whether some trial is shown as running."""
        return bool(self._last_steps)

    def catch_up(
        self,
        running: Curves | None = None,
        during_a_batch: AbstractContextManager[object] | None = None,
        on_progress: OnProgress | None = None,
    ) -> str | None:
        """Bring MLflow up to date. Returns what it still lacks and why, and raises if it takes no runs at all.

        `running` has the curves of the trials to show as running. `during_a_batch` is entered while runs are written,
        so that a caller can stop between two batches.
        """
        running = running or {}
        state = (self._ledger.version(), frozenset(running))
        if state != self._last_state:
            self._follow_the_ledger(running, during_a_batch or nullcontext(), on_progress)
            self._last_state = state
        self._extend_curves(running)
        self._writer.fill_gaps()
        return self._writer.fault

    def _note_existing(self, run: StoredRun) -> None:
        tags = run.tags
        if WITHDRAWN_TAG in tags:
            self._to_withdraw.append(run)  # a kill may have come before its deletion
        elif run.deleted and run.status == RUNNING:
            return  # the user has deleted it before it was complete, which is no answer to its result
        elif tags.get(KIND_TAG) == Kind.CANDIDATE:
            self._candidate_runs[tags["candidate"]] = run
        elif SCRIPT_RUN_TAG in tags:
            self._script_runs[tags["candidate"]][tags[SCRIPT_RUN_TAG]] = run
        elif tags.get("trial", "").isdecimal():
            self._trial_runs[_TrialKey(int(tags["trial"]), run.started)] = run

    def _follow_the_ledger(
        self, running: Curves, during_a_batch: AbstractContextManager[object], on_progress: OnProgress | None
    ) -> None:
        history = self._ledger.history()
        metadata = self._ledger.metadata()
        self._contents.follow(metadata, history)
        view = view_of(self._experiment, metadata, history)
        if view != self._view:
            save_view(self._client, view)
            self._view = view

        shown = {trial.id for trial in history.trials_in(State.RUNNING) if trial.id in running}
        standings = summaries(history, shown)
        with during_a_batch, self._store.batch():
            self._retire_runs_without(standings)
        changes = self._changes(standings)
        total = sum(len(change.summary.trials) for change in changes)
        done = 0
        for batch in _batches(changes, self._store.runs_in_a_batch):
            with during_a_batch, self._store.batch():
                for change in batch:
                    self._write_candidate(change, running)
            done += sum(len(change.summary.trials) for change in batch)
            if on_progress:
                on_progress(done, total)
        if changes and self._workspace.config.tracking_uri and history.traits.snapshots_project:
            runs = {trial.id: self._trial_runs[_key_of(trial)] for each in standings for trial in each.trials}
            adopt_script_runs(self._client, self._search_id, runs)

    def _changes(self, standings: Sequence[Summary]) -> list[_Change]:
        """The candidates that have changed. A former champion is first, so that there are never two."""
        earlier = {key: run.tags.get(ORDER_TAG, "") for key, run in self._candidate_runs.items()}
        labels = order_labels([summary.candidate.id for summary in standings], earlier)
        wanted = [_Change(summary, labels[summary.candidate.id]) for summary in standings]
        changes = [change for change in wanted if change != self._mirrored.get(change.summary.candidate.id)]
        marked = {
            run.tags["candidate"]
            for run in [*self._candidate_runs.values(), *self._trial_runs.values()]
            if run.tags.get(STANDING_TAG) == Standing.CHAMPION
        }
        return sorted(changes, key=lambda change: not _is_deposed(change.summary, marked))

    def _write_candidate(self, change: _Change, running: Curves) -> None:
        summary = change.summary
        key = summary.candidate.id
        stored = self._candidate_runs.get(key)
        wanted = self._contents.of_candidate(summary, change.order, stored.figures if stored else {})
        run = self._candidate_runs[key] = self._writer.open(stored, wanted)
        for trial in summary.trials:
            curve_so_far = () if trial.state.finished else running[trial.id]
            self._write_trial(summary, trial, run, curve_so_far)
        for script_run in self._script_runs[key].values():  # some may be of a trial that a restore has lost
            self._writer.retag(script_run, {STANDING_TAG: summary.standing})
        self._writer.close(run, wanted)
        self._mirrored[key] = change

    def _write_trial(self, summary: Summary, trial: Trial, parent: StoredRun, curve_so_far: Sequence[Point]) -> None:
        key = _key_of(trial)
        stored = self._trial_runs.get(key)
        if stored and self._has_another_curve(stored, trial, curve_so_far):
            self._withdraw_trial(key)
            stored = None
        wanted = self._contents.of_trial(summary, trial, parent.id, curve_so_far)
        run = self._trial_runs[key] = self._writer.open(stored, wanted)
        if not trial.state.finished:
            self._last_steps.setdefault(run.id, -1)
            return
        self._last_steps.pop(run.id, None)
        self._write_script_runs(summary, trial, run)
        self._writer.close(run, wanted)

    def _has_another_curve(self, run: StoredRun, trial: Trial, curve_so_far: Sequence[Point]) -> bool:
        """Whether the points that it got while its trial ran are of a curve that was given up. None can be deleted."""
        if FIRST_POINT_TAG not in run.tags:
            return False
        curve = self._ledger.finished_trial(trial.id)[2] if trial.state.finished else curve_so_far
        return run.tags[FIRST_POINT_TAG] != first_point(curve)

    def _write_script_runs(self, summary: Summary, trial: Trial, trial_run: StoredRun) -> None:
        stored = self._script_runs[summary.candidate.id]
        for script_run in read_script_runs(self._workspace.log_of(trial.id)):
            parent = stored.get(script_run.tags.get(PARENT_TAG, ""), trial_run)
            wanted = self._contents.of_script(summary, trial, script_run, parent.id)
            run = stored[script_run.id] = self._writer.open(stored.get(script_run.id), wanted)
            self._writer.close(run, wanted)

    def _extend_curves(self, running: Curves) -> None:
        """Give the running trials their new points. One whose curve has begun anew gets a new run in the next pass."""
        if not self.shows_running:
            return
        trials = [trial for change in self._mirrored.values() for trial in change.summary.trials]
        with self._store.batch():
            for trial in trials:
                if not trial.state.finished:
                    self._extend_curve(trial, running[trial.id])

    def _extend_curve(self, trial: Trial, curve: Sequence[Point]) -> None:
        run = self._trial_runs[_key_of(trial)]
        if self._has_another_curve(run, trial, curve):
            self._mirrored.pop(trial.candidate, None)
            self._last_state = None
            return
        new = [point for point in curve if point.tokens > self._last_steps[run.id]]
        if new:
            self._writer.retag(run, {FIRST_POINT_TAG: first_point(curve)})
            self._store.add_metrics(run.id, self._contents.curve(trial, new))
            self._last_steps[run.id] = new[-1].tokens

    def _retire_runs_without(self, standings: Sequence[Summary]) -> None:
        """Deal with the runs that stand for nothing in the ledger.

        That of an attempt which was lost is withdrawn. That of a finished trial, as after a restore, stays, but no
        longer has a standing.
        """
        while self._to_withdraw:
            self._writer.withdraw(self._to_withdraw.pop())
        trials = {_key_of(trial) for summary in standings for trial in summary.trials}
        for key in self._trial_runs.keys() - trials:
            if self._trial_runs[key].tags.get("state") == State.RUNNING:
                self._withdraw_trial(key)
            else:
                self._disown(self._trial_runs[key])
        with_trials = {run.tags.get("candidate") for run in self._trial_runs.values()}
        for candidate in self._candidate_runs.keys() - {summary.candidate.id for summary in standings}:
            self._mirrored.pop(candidate, None)
            if candidate not in with_trials:
                self._writer.withdraw(self._candidate_runs.pop(candidate))
                continue
            for run in (self._candidate_runs[candidate], *self._script_runs[candidate].values()):
                self._disown(run)

    def _withdraw_trial(self, key: _TrialKey) -> None:
        run = self._trial_runs.pop(key)
        self._last_steps.pop(run.id, None)
        self._writer.withdraw(run)

    def _disown(self, run: StoredRun) -> None:
        name = run.tags.get(NAME_TAG, "").removeprefix(CHAMPION_MARK)
        self._writer.retag(run, {STANDING_TAG: None, ORDER_TAG: None, NAME_TAG: name})
        if not self._workspace.config.tracking_uri:  # on a shared server, a copy of this search may be logging it
            self._writer.abandon(run)


def _key_of(trial: Trial) -> _TrialKey:
    return _TrialKey(trial.id, start_of(trial))


def _is_deposed(summary: Summary, marked_as_champion: set[str]) -> bool:
    return summary.candidate.id in marked_as_champion and summary.standing != Standing.CHAMPION


def _batches(changes: Sequence[_Change], runs_in_each: int) -> list[list[_Change]]:
    batches: list[list[_Change]] = []
    runs = runs_in_each
    for change in changes:
        if runs >= runs_in_each:
            batches.append([])
            runs = 0
        batches[-1].append(change)
        runs += 1 + len(change.summary.trials)
    return batches


def mirror_lock(workspace: Workspace) -> FileLock:
    """The lock that a mirror holds while it logs. Two mirrors of one search could each create the same run."""
    return FileLock(workspace.search / "mirror.lock")
