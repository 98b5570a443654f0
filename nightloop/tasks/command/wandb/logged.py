"""The score that a trial gave to `wandb.log` or to its run's summary."""

import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TypeGuard

from nightloop.config.space import is_number
from nightloop.errors import suggest
from nightloop.runs.secrets import Mask
from nightloop.tasks.command.metrics.messages import Messages
from nightloop.tasks.command.metrics.reader import Curve, Score
from nightloop.tasks.command.metrics.readings import MetricError
from nightloop.tasks.command.wandb.run_file import UnfinishedRunError, read_rows

SAMPLED_ROWS = 10_000
"""The names in so many of a run's first rows are suggested in place of one that it does not have."""
SUGGESTION_CHARACTERS = 300
NAMES = 10_000
"""The latest value of so many of a run's names is kept in mind."""
_RUN_FILE = re.compile(r"(?:^|/)offline-run-[^/]+/run-[^/]+\.wandb$")


def logged_score(written: Mapping[str, Path], run_id: str, messages: Messages, otherwise: Callable[[], Score]) -> Score:
    """Reads the score from the run files among those that a trial wrote, or else calls `otherwise`.

    Of several runs that have the metric, the sweep's own counts before any with another id, and then the last.
    """
    files = _run_files(written, run_id)
    for path in files:
        try:
            score = _score_of_run(path, messages)
        except UnfinishedRunError:
            return _or_else(otherwise, "its W&B run was cut short. Call wandb.finish() before the process ends.")
        if score:
            return score
    names = _names_in(files[0]) if files else []
    cause = f"it gave no {messages.name} to wandb."
    if names:
        cause += " " + messages.mask(suggest(messages.name, names))[:SUGGESTION_CHARACTERS]
    return _or_else(otherwise, cause)


def logged_metrics(written: Mapping[str, Path], run_id: str, mask: Mask) -> dict[str, float]:
    """The last value of each name in the run that counts first, if that is a finite number."""
    latest: dict[str, object] = {}
    try:
        for path in _run_files(written, run_id)[:1]:
            for row in read_rows(path):
                latest |= {name: value for name, value in row.values.items() if name in latest or len(latest) < NAMES}
    except UnfinishedRunError:
        return {}
    return {
        name: float(value)
        for name, value in latest.items()
        if _is_finite(value) and _is_the_scripts_own(name) and mask(name) == name and not _is_of_media(name, latest)
    }


class LoggedCurve:
    """The metric's values while the script runs. W&B writes its own file too late, so `startup.py` keeps another."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._bytes_read = 0
        self._curve = Curve()

    def so_far(self) -> Curve:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._bytes_read)
            for line in file:
                if line.endswith(b"\n"):
                    self._bytes_read += len(line)
                    self._curve.add(float(line))
        return self._curve


def _run_files(written: Mapping[str, Path], run_id: str) -> list[Path]:
    files = [path for name, path in written.items() if _RUN_FILE.search(name)]
    return sorted(files, key=lambda path: (path.name == f"run-{run_id}.wandb", path.stat().st_mtime_ns), reverse=True)


def _is_the_scripts_own(name: str) -> bool:
    """W&B's own names begin with an underscore."""
    return name.isprintable() and not name.startswith("_")


def _is_of_media(name: str, values: Mapping[str, object]) -> bool:
    """Whether it is a detail of an image or a table, such as its width."""
    return f"{name.rpartition('.')[0]}._type" in values


def _score_of_run(path: Path, messages: Messages) -> Score | None:
    """Returns the metric's last value in the history or the summary, which is the one that W&B would show."""
    name = messages.name
    curve = Curve()
    last_row = None
    for row in read_rows(path, prefix=name):
        if name not in row.values:
            continue
        last_row = row
        if not row.is_summary and _is_finite(row.values[name]):
            curve.add(row.values[name])
    if last_row is None:
        return None
    value = last_row.values[name]
    if not _is_finite(value):
        shown = messages.mask(str(value))[:40]
        raise MetricError(f"the last {name} given to wandb is {shown!r}, which is no finite number")
    source = f"{name} {value} was read from what the script gave to wandb"
    return Score(value=float(value), curve=curve.points(), source=source)


def _names_in(path: Path) -> list[str]:
    """Returns some names under which a run has numbers."""
    names: set[str] = set()
    for row in islice(read_rows(path), SAMPLED_ROWS):
        names.update(name for name, value in row.values.items() if is_number(value))
    return sorted(filter(_is_the_scripts_own, names))


def _or_else(read_printed: Callable[[], Score], cause: str) -> Score:
    """Returns the printed score. If there is none either, the error names both causes."""
    try:
        return read_printed()
    except MetricError as error:
        raise MetricError(f"{cause} Besides, {error}") from None


def _is_finite(value: object) -> TypeGuard[float]:
    return is_number(value) and abs(value) <= sys.float_info.max
