"""Makes a store's runs what they should be, by steps between any two of which a kill is safe."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from nightloop.runs.mirror.names import FORMAT, FORMAT_TAG, MISSING_TAG, WITHDRAWN_TAG, as_text
from nightloop.runs.mirror.store import KILLED, RUNNING, Metric, RefusedError, Store, StoredRun

FAILED_RETRIES_A_PASS = 3
PARTS_NAMED = 6
METRICS_PART = "metrics"


@dataclass(frozen=True, kw_only=True)
class Contents:
    """The parts of a run that are stored once. Storing them again changes nothing."""

    metrics: Sequence[Metric] = ()
    params: Mapping[str, str]
    files: Mapping[str, bytes]


@dataclass(frozen=True, kw_only=True)
class WantedRun:
    """What a run should be. A tag or a figure that is None is one that it must not have."""

    started: int
    ended: int | None
    status: str
    tags: Mapping[str, str | None]
    first_tags: Mapping[str, str] = field(default_factory=dict)
    """Those that it begins with, and that are then the user's to change."""
    figures: Mapping[str, float | None] = field(default_factory=dict)
    """The metrics that have one value each, which may change."""
    contents: Callable[[], Contents]


class _Gap(NamedTuple):
    """The parts that a run lacks, and where they come from."""

    run: StoredRun
    parts: list[str]
    contents: Callable[[], Contents]


class RunWriter:
    """Writes runs, and keeps each `StoredRun` that it is given equal to what the store has.

    A run is ended last, so one that has ended is complete, but for what its tag `missing` names.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._gaps: dict[str, _Gap] = {}
        """By the run's id."""
        self._gap_cause = ""

    @property
    def fault(self) -> str | None:
        """What the store has not taken, and why."""
        missing = {part for gap in self._gaps.values() for part in gap.parts}
        if not missing:
            return None
        return f"it did not take {', '.join(sorted(missing)[:PARTS_NAMED])}: {self._gap_cause}"

    def open(self, run: StoredRun | None, wanted: WantedRun) -> StoredRun:
        """Create the run if there is none, and give it its contents and its figures."""
        if run is None:
            ours = {key: value for key, value in wanted.tags.items() if value is not None}
            tags = {**wanted.first_tags, **ours, FORMAT_TAG: FORMAT}
            run = StoredRun(id=self._store.create(wanted.started, tags), started=wanted.started, tags=tags)
        if run.deleted:  # the user has deleted it, and so it stays
            return run
        if run.status == RUNNING or run.tags.get(FORMAT_TAG) != FORMAT:
            self._fill(run, wanted.contents)
        elif MISSING_TAG in run.tags:
            self._gaps[run.id] = _Gap(run, run.tags[MISSING_TAG].split(), wanted.contents)
        self._revise_figures(run, wanted.figures)
        self.retag(run, {**wanted.tags, FORMAT_TAG: FORMAT})
        return run

    def close(self, run: StoredRun, wanted: WantedRun) -> None:
        """Give an opened run its status."""
        has_other_end = wanted.ended not in (None, run.ended)
        if not run.deleted and (run.status != wanted.status or has_other_end):
            self._set_status(run, wanted.status, wanted.ended)

    def retag(self, run: StoredRun, tags: Mapping[str, str | None]) -> None:
        changes = {key: value for key, value in tags.items() if run.tags.get(key) != value}
        if changes and not run.deleted:
            self._store.set_tags(run.id, changes)
            run.tags = {key: value for key, value in (run.tags | changes).items() if value is not None}

    def abandon(self, run: StoredRun) -> None:
        """End a run that nothing will complete."""
        if run.status == RUNNING and not run.deleted:
            self._set_status(run, KILLED, ended=None)

    def withdraw(self, run: StoredRun) -> None:
        """Delete a run that turned out to stand for no trial."""
        self._gaps.pop(run.id, None)
        if not run.deleted:
            self.retag(run, {WITHDRAWN_TAG: "true"})
            self.abandon(run)
            self._store.delete(run.id)

    def fill_gaps(self) -> None:
        """Try the missing parts again. Runs take turns, so that one that can never be filled holds up no other."""
        failures = 0
        for run_id in list(self._gaps):
            gap = self._gaps.pop(run_id)
            with self._store.batch():
                self._fill(gap.run, gap.contents)
            if run_id in self._gaps:
                failures += 1
            if failures == FAILED_RETRIES_A_PASS:
                return

    def _fill(self, run: StoredRun, contents: Callable[[], Contents]) -> None:
        """Store each part by itself, since a server may take the numbers and have no place for the files."""
        missing = []
        for part, store_it in self._parts(run, contents()):
            try:
                store_it()
            except RefusedError as error:
                missing.append(part)
                self._gap_cause = str(error)
        self._gaps.pop(run.id, None)
        if missing:
            self._gaps[run.id] = _Gap(run, missing, contents)
        self.retag(run, {MISSING_TAG: as_text(" ".join(missing)) or None})

    def _parts(self, run: StoredRun, contents: Contents) -> Iterator[tuple[str, Callable[[], None]]]:
        if contents.metrics:
            yield METRICS_PART, partial(self._add_metrics, run, contents.metrics)
        yield "params", partial(self._store.add_params, run.id, contents.params)
        for name, content in contents.files.items():
            yield name, partial(self._store.add_file, run.id, name, content)

    def _add_metrics(self, run: StoredRun, metrics: Sequence[Metric]) -> None:
        self._store.add_metrics(run.id, metrics)
        run.figures = {metric.key: metric.value for metric in metrics} | run.figures

    def _revise_figures(self, run: StoredRun, figures: Mapping[str, float | None]) -> None:
        changes = {key: value for key, value in figures.items() if run.figures.get(key) != value}
        if changes and METRICS_PART not in run.tags.get(MISSING_TAG, "").split():
            self._store.replace_figures(run.id, changes)
            run.figures = {key: value for key, value in (run.figures | changes).items() if value is not None}

    def _set_status(self, run: StoredRun, status: str, ended: int | None) -> None:
        self._store.set_status(run.id, status, ended)
        run.status = status
        run.ended = ended
