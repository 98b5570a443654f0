"""Writes the workspace's own MLflow store in SQL, many runs to a transaction.

MLflow's client spends some 30 ms on each run. MLflow still makes the tables and checks their version, its minor
version is pinned, and a test requires that its client reads the same from this store as from one that it wrote itself.
"""

import math
import secrets
import sqlite3
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from nightloop.errors import NightloopError
from nightloop.runs.mirror.client import TIMEOUT_SECONDS, describe_fault, milliseconds
from nightloop.runs.mirror.store import NAME_TAG, RUNNING, Metric, RefusedError, StoredRun

_RUNS_OF_A_SEARCH = """
    SELECT run_uuid FROM tags JOIN runs USING (run_uuid) WHERE key = 'search' AND value = ? AND experiment_id = ?
"""
_CREATE_RUN = """
    INSERT INTO runs (
        run_uuid, name, experiment_id, start_time, artifact_uri, status, lifecycle_stage,
        user_id, source_type, source_name, entry_point_name, source_version
    ) VALUES (?, ?, ?, ?, ?, ?, 'active', 'unknown', 'UNKNOWN', '', '', '')
"""
_METRIC_COLUMNS = "(run_uuid, key, value, timestamp, step, is_nan) VALUES (?, ?, ?, ?, ?, ?)"
_ADD_METRIC = f"INSERT OR IGNORE INTO metrics {_METRIC_COLUMNS}"
_KEEP_LATEST_METRIC = f"""
    INSERT INTO latest_metrics {_METRIC_COLUMNS} ON CONFLICT (key, run_uuid) DO UPDATE
    SET value = excluded.value, timestamp = excluded.timestamp, step = excluded.step, is_nan = excluded.is_nan
    WHERE (excluded.step, excluded.timestamp, excluded.value) > (step, timestamp, value)
"""


class OwnStore:
    """A `Store` in the SQLite file at `path`, whose runs keep their files under `artifacts`."""

    runs_in_a_batch = 200

    def __init__(self, path: Path, experiment: str, artifacts: Path) -> None:
        self._path = path
        self._experiment = int(experiment)
        self._artifacts = artifacts
        self._db: sqlite3.Connection
        """It is open during a batch."""

    @contextmanager
    def batch(self) -> Iterator[None]:
        with self._connect() as self._db, self._db:
            self._db.execute("PRAGMA foreign_keys = ON")  # `mlflow gc` may have removed a run
            self._db.execute("BEGIN IMMEDIATE")
            is_active = "SELECT 1 FROM experiments WHERE experiment_id = ? AND lifecycle_stage = 'active'"
            if not self._db.execute(is_active, [self._experiment]).fetchone():
                raise NightloopError("the experiment has been deleted")
            yield

    def runs_of(self, search_id: str) -> list[StoredRun]:
        def select(columns_and_table: str, rest: str = "") -> sqlite3.Cursor:
            query = f"SELECT run_uuid, {columns_and_table} WHERE run_uuid IN ({_RUNS_OF_A_SEARCH}) {rest}"
            return store.execute(query, [search_id, self._experiment])

        runs = {}
        with self._connect() as store:
            store.execute("BEGIN")  # so that the three reads see one state
            rows = select("start_time, end_time, status, lifecycle_stage FROM runs", "ORDER BY start_time")
            for run, started, ended, status, stage in rows:
                is_deleted = stage != "active"
                runs[run] = StoredRun(id=run, started=started, ended=ended, status=status, deleted=is_deleted, tags={})
            for run, key, value in select("key, value FROM tags"):
                runs[run].tags[sys.intern(key)] = value
            for run, key, value in select("key, value FROM latest_metrics", "AND NOT is_nan"):
                runs[run].figures[sys.intern(key)] = value
        return list(runs.values())

    def create(self, started: int, tags: Mapping[str, str]) -> str:
        run = _new_run_id()
        location = self._folder_of(run).as_uri()
        self._db.execute(_CREATE_RUN, [run, tags[NAME_TAG], self._experiment, started, location, RUNNING])
        self.set_tags(run, tags)
        return run

    def add_metrics(self, run: str, metrics: Sequence[Metric]) -> None:
        rows = [_metric_row(run, metric) for metric in metrics]
        self._db.executemany(_ADD_METRIC, rows)
        self._db.executemany(_KEEP_LATEST_METRIC, rows)

    def add_params(self, run: str, params: Mapping[str, str]) -> None:
        rows = [(run, key, value) for key, value in params.items()]
        self._db.executemany("INSERT OR IGNORE INTO params (run_uuid, key, value) VALUES (?, ?, ?)", rows)

    def add_file(self, run: str, name: str, content: bytes) -> None:
        path = self._folder_of(run) / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        except OSError as error:
            raise RefusedError(describe_fault(error)) from error

    def replace_figures(self, run: str, figures: Mapping[str, float | None]) -> None:
        for table in ("metrics", "latest_metrics"):
            self._db.executemany(f"DELETE FROM {table} WHERE run_uuid = ? AND key = ?", [(run, key) for key in figures])
        now = milliseconds(time.time())
        self.add_metrics(run, [Metric(key, value, now, step=0) for key, value in figures.items() if value is not None])

    def set_tags(self, run: str, tags: Mapping[str, str | None]) -> None:
        gone = [(run, key) for key, value in tags.items() if value is None]
        rows = [(run, key, value) for key, value in tags.items() if value is not None]
        self._db.executemany("DELETE FROM tags WHERE run_uuid = ? AND key = ?", gone)
        self._db.executemany("INSERT OR REPLACE INTO tags (run_uuid, key, value) VALUES (?, ?, ?)", rows)
        if NAME_TAG in tags:
            self._db.execute("UPDATE runs SET name = ? WHERE run_uuid = ?", [tags[NAME_TAG], run])

    def set_status(self, run: str, status: str, ended: int | None) -> None:
        update = "UPDATE runs SET status = ?, end_time = coalesce(?, end_time) WHERE run_uuid = ?"
        self._db.execute(update, [status, ended, run])

    def delete(self, run: str) -> None:
        update = "UPDATE runs SET lifecycle_stage = 'deleted', deleted_time = ? WHERE run_uuid = ?"
        self._db.execute(update, [milliseconds(time.time()), run])

    def _connect(self) -> closing[sqlite3.Connection]:
        """Open the file, but never make it: an empty one in the place of a deleted store would not be rebuilt."""
        return closing(sqlite3.connect(f"{self._path.as_uri()}?mode=rw", uri=True, timeout=TIMEOUT_SECONDS))

    def _folder_of(self, run: str) -> Path:
        return self._artifacts / run / "artifacts"


def _new_run_id() -> str:
    """32 hexadecimal digits, like MLflow's own. They rise with time, so a batch touches few pages of each index."""
    return f"{time.time_ns():016x}{secrets.token_hex(8)}"


def _metric_row(run: str, metric: Metric) -> tuple[str, str, float, int, int, bool]:
    """MLflow keeps NaN as a flag, and infinity as the largest float."""
    is_nan = math.isnan(metric.value)
    value = 0.0 if is_nan else float(metric.value)
    if math.isinf(value):
        value = math.copysign(sys.float_info.max, value)
    return run, metric.key, value, metric.timestamp, metric.step, is_nan
