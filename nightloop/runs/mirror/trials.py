"""Copies finished trials from the ledger to MLflow, exactly once each, whenever MLflow can be reached."""

import json
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, NamedTuple

from filelock import FileLock

from nightloop.runs.ledger.ledger import Ledger
from nightloop.runs.ledger.records import State
from nightloop.runs.mirror.client import connect, describe_fault, milliseconds, open_experiment
from nightloop.runs.mirror.run_contents import RunContents, time_span
from nightloop.runs.workspace import Workspace

if TYPE_CHECKING:
    from mlflow.entities import Run

PARTS = ("metrics", "params", "output.log", "setting.json")
"""What a run holds. Each is stored by itself, since a server may take the numbers and have no place for the files."""
MISSING_TAG = "missing"
"""The tag that lists the parts that a run still lacks."""
FAILED_RETRIES_A_PASS = 3
_RUN_STATUS = {State.DONE: "FINISHED", State.PRUNED: "KILLED"}


class _RunKey(NamedTuple):
    """What a trial's run is known by. The number is not enough: a restored or copied search gives it out again."""

    trial: int
    started: int
    """In milliseconds, as MLflow keeps it."""


class _Gap(NamedTuple):
    """The parts that a trial's run lacks."""

    trial: int
    parts: list[str]


class Mirror:
    """Keeps MLflow's copy of one search up to date.

    It stores nothing of its own, and learns from MLflow what is there. A run is ended last, so one that has ended is
    complete, but for what its tag `missing` names.
    """

    def __init__(self, workspace: Workspace, ledger: Ledger) -> None:
        self._workspace = workspace
        self._ledger = ledger
        self._metadata = ledger.metadata()
        self._contents = RunContents(workspace, self._metadata)
        self._run_filter = f"tags.search = '{self._metadata.search_id}'"
        self._client = connect(workspace)
        self._experiment = open_experiment(self._client, workspace)
        self.ranked_page = self._save_ranked_view()
        """The path, in MLflow's UI, of a table of this search's runs, best first."""

        self._ended: set[_RunKey] = set()
        self._interrupted: dict[_RunKey, str] = {}
        """The ids of the runs that an earlier mirror began and did not end."""
        self._gaps: dict[str, _Gap] = {}
        """By the run's id."""
        self._gap_cause = ""
        self._read_existing_runs()

    def catch_up(self, during_a_run: AbstractContextManager[object] | None = None) -> str | None:
        """Log every finished trial. Returns what MLflow still lacks and why, and raises if it takes no runs at all.

        `during_a_run` is entered while each run is logged, so that a caller can stop between two.
        """
        for key in self._finished_trials():
            if key not in self._ended:
                with during_a_run or nullcontext():
                    self._log_trial(key.trial, run=self._interrupted.pop(key, None))
                self._ended.add(key)
        self._end_orphaned_runs()
        self._fill_gaps()
        if not self._gaps:
            return None
        missing = {part for gap in self._gaps.values() for part in gap.parts}
        return f"it did not take {', '.join(sorted(missing))}: {self._gap_cause}"

    def _finished_trials(self) -> list[_RunKey]:
        return [_RunKey(number, milliseconds(started)) for number, started in self._ledger.finished()]

    def _save_ranked_view(self) -> str:
        """Save the table of this search's runs as a view, and return its path. A URL alone cannot choose columns."""
        run_filter = self._run_filter
        change = self._metadata.input_change
        if change:  # scores from other inputs are never ranked with these
            run_filter += f" AND tags.inputs = '{change.version}'"
        columns = self._contents.columns()
        view = {
            "searchFilter": run_filter,
            "orderByKey": columns[0],
            "orderByAsc": not self._metadata.objective.maximize,
            "selectedColumns": columns,
        }
        key = self._metadata.search_id[:8]
        self._client.set_experiment_tag(self._experiment, f"mlflow.sharedViewState.{key}", json.dumps(view))
        return f"/#/experiments/{self._experiment}/runs?viewStateShareKey={key}&workflowType=machine_learning"

    def _read_existing_runs(self) -> None:
        finished = set(self._finished_trials())
        for run in self._all_runs():
            key = _RunKey(int(run.data.tags["trial"]), run.info.start_time)
            if run.info.lifecycle_stage != "active":  # the user has deleted it, and so it stays
                self._ended.add(key)
                continue
            if run.info.status == "RUNNING":
                self._interrupted[key] = run.info.run_id
            else:
                self._ended.add(key)
            if key in finished and MISSING_TAG in run.data.tags:
                self._gaps[run.info.run_id] = _Gap(key.trial, run.data.tags[MISSING_TAG].split())

    def _all_runs(self) -> Iterator["Run"]:
        from mlflow.entities import ViewType

        token = None
        while True:
            page = self._client.search_runs([self._experiment], self._run_filter, ViewType.ALL, page_token=token)
            yield from page
            token = page.token
            if not token:
                return

    def _log_trial(self, number: int, run: str | None) -> None:
        """Make a trial's run, or finish the `run` that was interrupted."""
        candidate, trial, _ = self._ledger.finished_trial(number)
        started, ended = time_span(trial)
        if run is None:
            tags = self._contents.tags(candidate, trial)
            run = self._client.create_run(self._experiment, started, tags, candidate.name).info.run_id
        missing = self._store_parts(run, number, PARTS)
        if missing:
            self._note_gap(run, _Gap(number, missing))
        self._client.set_terminated(run, _RUN_STATUS.get(trial.state, "FAILED"), ended)

    def _store_parts(self, run: str, number: int, parts: Iterable[str]) -> list[str]:
        """Store these parts of a trial, and return those that MLflow did not take."""
        candidate, trial, curve = self._ledger.finished_trial(number)
        log = self._workspace.log_of(number)
        missing = []
        for part in parts:
            try:
                if part == "metrics":
                    metrics = self._contents.metrics(candidate, trial, curve)
                    self._client.log_batch(run, metrics=metrics)
                elif part == "params":
                    self._client.log_batch(run, params=self._contents.params(candidate, trial))
                elif part == "setting.json":
                    self._client.log_text(run, json.dumps(candidate.setting, indent=2), part)
                elif part == "output.log" and log.exists():
                    self._client.log_text(run, log.read_text("utf-8", "replace"), part)
            except Exception as error:  # each kind of artifact store raises its own
                missing.append(part)
                self._gap_cause = describe_fault(error)
        return missing

    def _end_orphaned_runs(self) -> None:
        """End the interrupted runs of trials that the ledger no longer has, as after a restore."""
        if self._workspace.config.tracking_uri:  # on a shared server, a copy of this search may be logging them
            return
        while self._interrupted:
            _, run = self._interrupted.popitem()
            self._client.set_terminated(run, "KILLED")

    def _note_gap(self, run: str, gap: _Gap) -> None:
        self._client.set_tag(run, MISSING_TAG, " ".join(gap.parts))
        self._gaps[run] = gap

    def _fill_gaps(self) -> None:
        """Try the missing parts again. Runs take turns, so that one that can never be filled holds up no other."""
        failures = 0
        for run in list(self._gaps):
            gap = self._gaps.pop(run)
            missing = self._store_parts(run, gap.trial, gap.parts)
            if not missing:
                self._client.delete_tag(run, MISSING_TAG)
                continue
            self._note_gap(run, _Gap(gap.trial, missing))
            failures += 1
            if failures == FAILED_RETRIES_A_PASS:
                return


def mirror_lock(workspace: Workspace) -> FileLock:
    """The lock that a mirror holds while it logs. Two mirrors of one search could each create the same run."""
    return FileLock(workspace.search / "mirror.lock")
