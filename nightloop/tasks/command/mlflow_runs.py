"""Reads the MLflow runs that a program logged into its own view of the project, for the mirror to put under its trial.

So a program needs no way out of its view, or off its node. MLflow is not imported: that costs seconds, and the
program's version may be another than ours. Only what its stores have kept since MLflow 1 is read.
"""

import json
import logging
import math
import re
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import yaml

from nightloop.runs.mirror.script_runs import SEARCH_TAG, TRIAL_TAG, ScriptRun
from nightloop.runs.mirror.store import Metric
from nightloop.runs.secrets import Mask

RUN_CONTEXT = "MLFLOW_RUN_CONTEXT"
"""MLflow adds the tags in this variable to every run that it starts."""
MOST_RUNS = 200
MOST_POINTS = 1000
"""Of one metric. A longer curve is thinned."""
CLOCK_SLACK_MS = 1000
_DATABASE_SUFFIXES = (".db", ".sqlite", ".sqlite3")
_RUNS_META_FILE = re.compile(r"/[0-9a-f]{32}/meta\.yaml$")
_FILE_STORE_STATUS = {1: "RUNNING", 2: "SCHEDULED", 3: "FINISHED", 4: "FAILED", 5: "KILLED"}
_DAMAGE = (sqlite3.Error, OSError, ValueError, KeyError, TypeError, yaml.YAMLError)

_log = logging.getLogger(__name__)


def with_run_context(environment: Mapping[str, str], search_id: str, trial: int) -> dict[str, str]:
    """The environment in which a program's runs name their trial, wherever it logs them."""
    return {RUN_CONTEXT: json.dumps({SEARCH_TAG: search_id, TRIAL_TAG: str(trial)}), **environment}


def runs_among(written: Mapping[str, Path], since_ms: int, mask: Mask) -> list[ScriptRun]:
    """The runs in the files that a trial wrote, oldest first. A store's earlier runs are left out."""
    runs: list[ScriptRun] = []
    for name, path in written.items():
        try:
            if name.endswith(_DATABASE_SUFFIXES) and path.is_file():
                runs += _runs_in_database(name, written, since_ms - CLOCK_SLACK_MS)
            elif _RUNS_META_FILE.search(name):
                runs += _run_in_folder(name, written, since_ms - CLOCK_SLACK_MS)
        except _DAMAGE as error:
            _log.debug("%s is no MLflow store that can be read: %s", name, error)
    runs.sort(key=lambda run: run.started)
    return [_as_kept(run, written, mask) for run in runs[:MOST_RUNS]]


def _runs_in_database(name: str, written: Mapping[str, Path], since_ms: int) -> list[ScriptRun]:
    with closing(sqlite3.connect(f"{written[name].absolute().as_uri()}?immutable=1", uri=True)) as database:
        database.execute("SELECT run_uuid FROM runs LIMIT 1")  # before a large database of another kind is copied
    with tempfile.TemporaryDirectory(prefix="nightloop-") as folder:
        # A program that was killed has left a journal, which SQLite applies only where it may write.
        for suffix in ("", "-journal", "-wal"):
            if name + suffix in written:
                shutil.copyfile(written[name + suffix], Path(folder, f"store{suffix}"))
        with closing(sqlite3.connect(Path(folder, "store"))) as store:
            query = """SELECT run_uuid, status, start_time, end_time FROM runs
                WHERE start_time >= ? AND lifecycle_stage = 'active' ORDER BY start_time LIMIT ?"""
            return [_run_in_database(store, *row) for row in store.execute(query, [since_ms, MOST_RUNS]).fetchall()]


def _run_in_database(store: sqlite3.Connection, run: str, status: str, started: int, ended: int | None) -> ScriptRun:
    def texts(table: str) -> dict[str, str]:
        rows = store.execute(f"SELECT key, value FROM {table} WHERE run_uuid = ?", [run])
        return {key: value or "" for key, value in rows}

    points = store.execute("SELECT key, value, timestamp, step, is_nan FROM metrics WHERE run_uuid = ?", [run])
    metrics = [Metric(key, math.nan if is_nan else value, time, step) for key, value, time, step, is_nan in points]
    return ScriptRun(
        id=run, status=status, started=started, ended=ended, tags=texts("tags"), params=texts("params"), metrics=metrics
    )


def _run_in_folder(meta_file: str, written: Mapping[str, Path], since_ms: int) -> list[ScriptRun]:
    """The run that has this file in a store like `mlruns/`, unless it is an earlier or a deleted one."""
    meta = yaml.safe_load(written[meta_file].read_bytes())
    if meta["start_time"] < since_ms or meta["lifecycle_stage"] != "active":
        return []
    folder = meta_file.removesuffix("meta.yaml")

    def texts(kind: str) -> dict[str, str]:
        prefix = f"{folder}{kind}/"
        files = {name.removeprefix(prefix): path for name, path in written.items() if name.startswith(prefix)}
        return {key: path.read_text("utf-8", "replace") for key, path in files.items()}

    run = ScriptRun(
        id=str(meta["run_id"]),
        status=_FILE_STORE_STATUS[meta["status"]],
        started=meta["start_time"],
        ended=meta["end_time"],
        tags=texts("tags"),
        params=texts("params"),
        metrics=[metric for key, text in texts("metrics").items() for metric in _metrics_in(key, text)],
    )
    return [run]


def _metrics_in(key: str, text: str) -> Iterator[Metric]:
    *whole_lines, _ = text.split("\n")
    for line in whole_lines:
        timestamp, value, step, *_ = line.split()
        yield Metric(key, float(value), int(timestamp), int(step))


def _as_kept(run: ScriptRun, written: Mapping[str, Path], mask: Mask) -> ScriptRun:
    """The run without secrets or endless curves, and with the place of its files."""
    folder = f"/{run.id}/artifacts/"
    with_files = next((name for name in written if folder in name), None)
    return replace(
        run,
        tags=_masked(run.tags, mask),
        params=_masked(run.params, mask),
        metrics=_thinned(run.metrics),
        artifacts=with_files and with_files.partition(folder)[0] + folder,
    )


def _masked(values: Mapping[str, str], mask: Mask) -> dict[str, str]:
    """The mask knows a secret by the name before it, too."""
    masked = {}
    for key, value in values.items():
        prefix = f"{key}='"
        masked[mask(key)] = mask.code(f"{prefix}{value}'").removeprefix(mask(prefix)).removesuffix("'")
    return masked


def _thinned(metrics: list[Metric]) -> list[Metric]:
    curves: dict[str, list[Metric]] = {}
    for metric in sorted(metrics, key=lambda metric: (metric.step, metric.timestamp)):
        curves.setdefault(metric.key, []).append(metric)
    kept: list[Metric] = []
    for curve in curves.values():
        stride = math.ceil(len(curve) / MOST_POINTS)
        kept += reversed(curve[::-stride])  # counted from the end, so that the last value stays
    return kept
