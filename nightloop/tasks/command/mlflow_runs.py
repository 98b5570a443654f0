"""Reads the MLflow runs that a program logged into its own view of the project, for the mirror to put under its trial.

So a program needs no way out of its view, or off its node. MLflow is not imported: that costs seconds, and the
program's version may be another than ours. Only what its stores have kept since MLflow 1 is read.
"""

import heapq
import json
import logging
import math
import re
import shutil
import sqlite3
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import yaml

from nightloop.runs.mirror.script_runs import SEARCH_TAG, TRIAL_TAG, ScriptRun
from nightloop.runs.mirror.store import Metric
from nightloop.runs.secrets import Mask

RUN_CONTEXT = "MLFLOW_RUN_CONTEXT"
"""MLflow adds the tags in this variable to every run that it starts."""
MOST_RUNS = 200
MOST_METRICS = 100
"""Of one run. Those with the shortest names are kept, as `val_loss` matters more than `grad_norm/layers.7.mlp`."""
MOST_POINTS = 1000
"""Of one metric. A longer curve is thinned."""
CLOCK_SLACK_MS = 1000
_DATABASE_SUFFIXES = (".db", ".sqlite", ".sqlite3")
_RUNS_FOLDER = re.compile(r"/[0-9a-f]{32}(?=/)")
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
    folders = _files_by_run_folder(written)
    for name, path in written.items():
        try:
            if name.endswith(_DATABASE_SUFFIXES) and path.is_file():
                runs += _runs_in_database(name, written, since_ms - CLOCK_SLACK_MS)
            elif _RUNS_META_FILE.search(name):
                runs += _run_in_folder(folders[name.removesuffix("meta.yaml")], since_ms - CLOCK_SLACK_MS)
        except _DAMAGE as error:
            _log.debug("%s is no MLflow store that can be read: %s", name, error)
    runs.sort(key=lambda run: run.started)
    return [_as_kept(run, written, mask) for run in runs[:MOST_RUNS]]


def _files_by_run_folder(written: Mapping[str, Path]) -> dict[str, dict[str, Path]]:
    """The files of each folder that is named like a run, by their names within it."""
    folders: dict[str, dict[str, Path]] = defaultdict(dict)
    for name, path in written.items():
        for run_id in _RUNS_FOLDER.finditer(name):
            start = run_id.end() + 1
            folders[name[:start]][name[start:]] = path
    return folders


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

    keys = _kept_keys(key for [key] in store.execute("SELECT DISTINCT key FROM metrics WHERE run_uuid = ?", [run]))
    query = """SELECT key, value, timestamp, step, is_nan FROM metrics
        WHERE run_uuid = ? AND key IN (SELECT value FROM json_each(?)) ORDER BY key"""
    rows = store.execute(query, [run, json.dumps(keys)])
    points = (Metric(key, math.nan if is_nan else value, time, step) for key, value, time, step, is_nan in rows)
    metrics = [metric for _, curve in groupby(points, key=lambda point: point.key) for metric in _thinned(curve)]
    return ScriptRun(
        id=run, status=status, started=started, ended=ended, tags=texts("tags"), params=texts("params"), metrics=metrics
    )


def _run_in_folder(files: Mapping[str, Path], since_ms: int) -> list[ScriptRun]:
    """The run that has these files in a store like `mlruns/`, unless it is an earlier or a deleted one."""
    meta = yaml.safe_load(files["meta.yaml"].read_bytes())
    if meta["start_time"] < since_ms or meta["lifecycle_stage"] != "active":
        return []

    def keys(kind: str) -> list[str]:
        return [name.removeprefix(f"{kind}/") for name in files if name.startswith(f"{kind}/")]

    def text(kind: str, key: str) -> str:
        return files[f"{kind}/{key}"].read_text("utf-8", "replace")

    curves = (_metrics_in(key, text("metrics", key)) for key in _kept_keys(keys("metrics")))
    run = ScriptRun(
        id=str(meta["run_id"]),
        status=_FILE_STORE_STATUS[meta["status"]],
        started=meta["start_time"],
        ended=meta["end_time"],
        tags={key: text("tags", key) for key in keys("tags")},
        params={key: text("params", key) for key in keys("params")},
        metrics=[metric for curve in curves for metric in _thinned(curve)],
    )
    return [run]


def _kept_keys(keys: Iterable[str]) -> list[str]:
    return heapq.nsmallest(MOST_METRICS, keys, key=lambda key: (len(key), key))


def _metrics_in(key: str, text: str) -> Iterator[Metric]:
    *whole_lines, _ = text.split("\n")
    for line in whole_lines:
        timestamp, value, step, *_ = line.split()
        yield Metric(key, float(value), int(timestamp), int(step))


def _as_kept(run: ScriptRun, written: Mapping[str, Path], mask: Mask) -> ScriptRun:
    """The run without secrets, and with the place of its files."""
    folder = f"/{run.id}/artifacts/"
    with_files = next((name for name in written if folder in name), None)
    return replace(
        run,
        tags=_masked(run.tags, mask),
        params=_masked(run.params, mask),
        artifacts=with_files and with_files.partition(folder)[0] + folder,
    )


def _masked(values: Mapping[str, str], mask: Mask) -> dict[str, str]:
    """The mask knows a secret by the name before it, too."""
    masked = {}
    for key, value in values.items():
        prefix = f"{key}='"
        masked[mask(key)] = mask.code(f"{prefix}{value}'").removeprefix(mask(prefix)).removesuffix("'")
    return masked


def _thinned(points: Iterable[Metric]) -> list[Metric]:
    """At most `MOST_POINTS` of one metric's points, evenly spread and in order."""
    curve = sorted(points, key=lambda point: (point.step, point.timestamp))
    stride = max(1, math.ceil(len(curve) / MOST_POINTS))
    return curve[::-stride][::-1]  # counted from the end, so that the last value stays
