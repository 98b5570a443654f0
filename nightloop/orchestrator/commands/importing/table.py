"""Trials from a table: Optuna's, W&B's, MLflow's or our own export, or one that was typed."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from nightloop.config.overrides import read_value
from nightloop.connectome.tables import tables_in
from nightloop.errors import InputError
from nightloop.orchestrator.commands.importing.columns import STATE_COLUMNS, first_column
from nightloop.orchestrator.commands.importing.source import Record, Source, columns_of, prefixed, require_few_enough

_PACKED_COLUMNS = ("config", "summary")
"""The export that W&B's manual shows has a whole dict in each of these."""
_WITH_A_COMMA = re.compile(r"[-+]?\d+,\d+(e[-+]?\d+)?", re.IGNORECASE)
_WITH_A_POINT = re.compile(r"[-+]?\d*\.\d+(e[-+]?\d+)?", re.IGNORECASE)
_MAY_HAVE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_GUARD_AGAINST_A_FORMULA = re.compile(r"^'(?=\s*[=+\-@])")


def read_table(path: Path, headers: Collection[str]) -> Source:
    """Read a CSV or TSV file. Its header is the first line with two of `headers`."""
    tables = tables_in(path, headers)
    if len(tables) != 1 or not any(tables[0].columns):
        raise InputError(f"{path} is no table of trials, Optuna database or search. Give one of those.")
    [table] = tables
    columns = [column for column in table.columns if column]
    rows: list[dict[str, Any]] = []
    for batch in table.batches(columns):
        rows += filter(None, map(_without_empty_cells, batch.to_pylist()))
        require_few_enough(len(rows), path.name)
    rows = [row for row in rows if list(row) != list(row.values())]  # joined files repeat the header
    if _has_decimal_commas(rows):
        rows = [{column: _with_a_point(cell) for column, cell in row.items()} for row in rows]

    state = first_column(STATE_COLUMNS, columns) or ""
    records = [Record(_unpacked(row), state=str(row.get(state, ""))) for row in rows]
    return Source(name=path.name, columns=list(dict.fromkeys(columns + columns_of(records))), records=records)


def _without_empty_cells(row: dict[str, Any]) -> dict[str, Any]:
    cells = {column: _tidied(cell) if isinstance(cell, str) else cell for column, cell in row.items()}
    return {column: cell for column, cell in cells.items() if cell not in ("", None)}


def _tidied(cell: str) -> str:
    return _GUARD_AGAINST_A_FORMULA.sub("", cell.strip()).replace("\N{MINUS SIGN}", "-")


def _has_decimal_commas(rows: list[dict[str, Any]]) -> bool:
    """Return whether some number can be read only so, and none has a decimal point."""
    texts = {cell for row in rows for cell in row.values() if isinstance(cell, str)}
    is_sure = any(_WITH_A_COMMA.fullmatch(text) and not _MAY_HAVE_THOUSANDS.fullmatch(text) for text in texts)
    return is_sure and not any(map(_WITH_A_POINT.fullmatch, texts))


def _with_a_point(cell: Any) -> Any:
    return cell.replace(",", ".") if isinstance(cell, str) and _WITH_A_COMMA.fullmatch(cell) else cell


def _unpacked(row: dict[str, Any]) -> dict[str, Any]:
    cells = dict(row)
    for column in _PACKED_COLUMNS:
        packed = read_value(row.get(column))
        if isinstance(packed, dict):
            cells |= prefixed(f"{column}.", packed)
    return cells
