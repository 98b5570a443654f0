"""The MLflow runs that a trial's program made by itself, as they are kept beside its log until they are mirrored."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from nightloop.runs.mirror.store import Metric

SEARCH_TAG = "nightloop.search"
TRIAL_TAG = "nightloop.trial"
"""A command's own runs get these two tags, in whatever store it logs them."""


@dataclass(frozen=True, kw_only=True)
class ScriptRun:
    """One such run. Its field names are stored, and its times are in milliseconds."""

    id: str
    """Its id in the store that the program wrote."""
    status: str
    started: int
    ended: int | None
    tags: dict[str, str]
    params: dict[str, str]
    metrics: list[Metric]
    artifacts: str | None = None
    """The folder of its files, among those that the trial wrote."""


def record_beside(log: Path) -> Path:
    """The file that holds the runs of the trial with this log."""
    return log.with_suffix(".mlflow.json")


def write_script_runs(log: Path, runs: Sequence[ScriptRun]) -> None:
    record = record_beside(log)
    if runs:
        record.write_text(json.dumps([asdict(run) for run in runs]))
    else:
        record.unlink(missing_ok=True)  # an earlier attempt may have left one


def read_script_runs(log: Path) -> list[ScriptRun]:
    try:
        runs = [ScriptRun(**fields) for fields in json.loads(record_beside(log).read_text())]
    except (FileNotFoundError, ValueError):  # a kill may have cut it short
        return []
    return [replace(run, metrics=[Metric(*metric) for metric in run.metrics]) for run in runs]
