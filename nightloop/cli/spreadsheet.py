"""The leaderboard as CSV, in which no name or note can become a formula."""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

from nightloop.config.space import is_number
from nightloop.models.flat import Scalar, flatten
from nightloop.models.parse import parse
from nightloop.runs.ledger.records import Candidate
from nightloop.runs.views.leaderboard import Row

TEXTS_CACHED = 1024
"""Most cells hold one of a few words."""
_BEFORE_PARAMS = ("seeds", "failed_seeds", "standing", "parameters", "tokens_per_second", "proposer", "edit")
_AFTER_PARAMS = ("starved_seeds", "seeded")
"""Newer columns come last, so that none that a sheet refers to has moved."""
_BEFORE_A_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@＝＋－＠])")
"""Not only at the start: where a spreadsheet splits at semicolons or tabs, our quotes do not keep a text whole."""


def as_csv(rows: Sequence[Row], candidates: Mapping[str, Candidate]) -> str:
    """Write a header, and a line for each row. Each parameter, metric and field of a setting gets a column."""
    params = list(dict.fromkeys(name for row in rows for name in row.params))
    metrics = list(dict.fromkeys(name for row in rows for name in row.metrics))
    architectures = _architectures([candidates[row.candidate] for row in rows])
    fields = list(dict.fromkeys(name for architecture in architectures for name in architecture))
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    param_columns = [f"params.{name}" for name in params]
    header = ["candidate", "name", "score", "low", "high", *_BEFORE_PARAMS, *param_columns, *_AFTER_PARAMS]
    header += [f"metrics.{name}" for name in metrics]
    header += ["budget", *(f"params.{name}" for name in fields)]
    writer.writerow(map(_safe_cell, header))
    for row, architecture in zip(rows, architectures, strict=True):
        cells = [*_cells(row, params, metrics), row.budget or "", *(architecture.get(name, "") for name in fields)]
        writer.writerow(map(_safe_cell, cells))
    return text.getvalue()


def _architectures(candidates: Sequence[Candidate]) -> list[dict[str, Scalar]]:
    """The fields of each one's setting. Many differ only in their recipes, so each setting is read once."""
    settings = {candidate.setting_id: candidate.setting for candidate in candidates if not candidate.code}
    fields = {key: flatten(parse(setting)) for key, setting in settings.items()}
    return [fields.get(candidate.setting_id, {}) for candidate in candidates]


def _cells(row: Row, params: Sequence[str], metrics: Sequence[str]) -> list[object]:
    low, high = row.interval or ("", "")
    cells: list[object] = [row.candidate, row.name, row.score, low, high]
    cells += [getattr(row, field) for field in _BEFORE_PARAMS]
    cells += [row.params.get(name, "") for name in params]
    cells += [getattr(row, field) for field in _AFTER_PARAMS]
    cells += [row.metrics.get(name, "") for name in metrics]
    return cells


def _safe_cell(value: object) -> object:
    """Keep a number as it is, and put an apostrophe before any text that a spreadsheet would evaluate."""
    if is_number(value):
        return value
    if isinstance(value, str):
        return _safe_text(str(value))
    return _safe_text(json.dumps(value, ensure_ascii=False))


@lru_cache(maxsize=TEXTS_CACHED)
def _safe_text(text: str) -> str:
    return _BEFORE_A_FORMULA.sub(r"\1'", text)
