"""What the mirror needs of an MLflow store, and how any store gives that through MLflow's client."""

import io
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

from nightloop.runs.mirror.client import describe_fault, milliseconds

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

RUNNING = "RUNNING"
FINISHED = "FINISHED"
FAILED = "FAILED"
KILLED = "KILLED"
NAME_TAG = "mlflow.runName"
PARENT_TAG = "mlflow.parentRunId"


class Metric(NamedTuple):
    """One value of a metric. MLflow ignores one that it has already, if all four fields are the same."""

    key: str
    value: float
    timestamp: int
    step: int


@dataclass(kw_only=True)
class StoredRun:
    """A run as the store has it. Times are in milliseconds."""

    id: str
    started: int
    tags: dict[str, str]
    status: str = RUNNING
    ended: int | None = None
    deleted: bool = False
    figures: dict[str, float] = field(default_factory=dict)
    """The latest value of each metric."""


class RefusedError(Exception):
    """The store did not take a part of a run, and may still take the others."""


class Store(Protocol):
    """The runs of one experiment."""

    runs_in_a_batch: int

    def batch(self) -> AbstractContextManager[object]:
        """A block of changes, which the store may make in one transaction."""

    def runs_of(self, search_id: str) -> list[StoredRun]:
        """All the runs of a search, deleted ones too, oldest first."""

    def create(self, started: int, tags: Mapping[str, str]) -> str:
        """Begin a run, and return its id."""

    def add_metrics(self, run: str, metrics: Sequence[Metric]) -> None: ...

    def add_params(self, run: str, params: Mapping[str, str]) -> None:
        """Add those that it does not have. A parameter never changes."""

    def add_file(self, run: str, name: str, content: bytes) -> None: ...

    def replace_figures(self, run: str, figures: Mapping[str, float | None]) -> None:
        """Give other values to metrics that have one each. None takes a value away."""

    def set_tags(self, run: str, tags: Mapping[str, str | None]) -> None:
        """Set tags in one step, after deleting those whose value is None."""

    def set_status(self, run: str, status: str, ended: int | None) -> None: ...

    def delete(self, run: str) -> None: ...


class ClientStore:
    """A `Store` behind MLflow's client: a server, or a database that the user has named."""

    runs_in_a_batch = 1

    def __init__(self, client: "MlflowClient", experiment: str) -> None:
        self._client = client
        self._experiment = experiment
        self._revisions: dict[str, int] = {}
        """For each run that this object created, how often its figures have been replaced."""

    def batch(self) -> AbstractContextManager[object]:
        return nullcontext()

    def runs_of(self, search_id: str) -> list[StoredRun]:
        from mlflow.entities import ViewType

        runs = all_runs(self._client, [self._experiment], f"tags.search = '{search_id}'", ViewType.ALL)
        return sorted(map(_as_stored, runs), key=lambda run: run.started)

    def create(self, started: int, tags: Mapping[str, str]) -> str:
        run = self._client.create_run(self._experiment, started, dict(tags)).info.run_id
        self._revisions[run] = 0
        return run

    def add_metrics(self, run: str, metrics: Sequence[Metric]) -> None:
        with _may_be_refused():
            self._log(run, metrics)

    def add_params(self, run: str, params: Mapping[str, str]) -> None:
        from mlflow.entities import Param

        with _may_be_refused():
            known = {} if run in self._revisions else self._client.get_run(run).data.params
            self._client.log_batch(run, params=[Param(key, text) for key, text in params.items() if key not in known])

    def add_file(self, run: str, name: str, content: bytes) -> None:
        with _may_be_refused():
            self._client.log_stream(run, io.BytesIO(content), name)

    def replace_figures(self, run: str, figures: Mapping[str, float | None]) -> None:
        """No call deletes a metric. But a table shows the highest step, and sorts NaN last."""
        if run in self._revisions:
            self._revisions[run] += 1
            step = self._revisions[run]
        else:
            steps = [point.step for key in figures for point in self._client.get_metric_history(run, key)]
            step = max(steps, default=0) + 1
        now = milliseconds(time.time())
        values = {key: math.nan if value is None else value for key, value in figures.items()}
        self._log(run, [Metric(key, value, timestamp=now, step=step) for key, value in values.items()])

    def set_tags(self, run: str, tags: Mapping[str, str | None]) -> None:
        from mlflow.entities import RunTag

        for key, value in tags.items():
            if value is None:
                self._client.delete_tag(run, key)
        self._client.log_batch(run, tags=[RunTag(key, value) for key, value in tags.items() if value is not None])

    def set_status(self, run: str, status: str, ended: int | None) -> None:
        if status == RUNNING:
            self._client.update_run(run, status)
        else:
            self._client.set_terminated(run, status, ended)

    def delete(self, run: str) -> None:
        self._client.delete_run(run)

    def _log(self, run: str, metrics: Sequence[Metric]) -> None:
        from mlflow import entities

        self._client.log_batch(run, metrics=[entities.Metric(*metric) for metric in metrics])


def all_runs(client: "MlflowClient", experiments: list[str], run_filter: str, view_type: int) -> Iterator["Run"]:
    """The runs that match a filter, from every page of the answer."""
    token = None
    while True:
        page = client.search_runs(experiments, run_filter, view_type, page_token=token)
        yield from page
        token = page.token
        if not token:
            return


def _as_stored(run: "Run") -> StoredRun:
    return StoredRun(
        id=run.info.run_id,
        started=run.info.start_time,
        tags=dict(run.data.tags),
        status=run.info.status,
        ended=run.info.end_time,
        deleted=run.info.lifecycle_stage != "active",
        figures={key: value for key, value in run.data.metrics.items() if not math.isnan(value)},
    )


@contextmanager
def _may_be_refused() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each kind of artifact store raises its own
        raise RefusedError(describe_fault(error)) from error
