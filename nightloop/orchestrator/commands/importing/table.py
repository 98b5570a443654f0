"""Trials from a table: Optuna's, W&B's, MLflow's or our own export, or one that was typed."""

import re
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

from nightloop.config.overrides import read_value
from nightloop.errors import InputError
from nightloop.orchestrator.commands.importing.columns import STATE_COLUMNS, first_column, no_parameters
from nightloop.orchestrator.commands.importing.source import Record, Source, columns_of, prefixed, require_few_enough
from nightloop.text import key_of
from nightloop.training.data.csv_records import Wanted, table_records
from nightloop.training.data.text_file import open_text

_PACKED_COLUMNS = ("config", "summary")
"""The export that W&B's manual shows has a whole dict in each of these."""
_WITH_A_COMMA = re.compile(r"[-+]?\d+,\d+(e[-+]?\d+)?", re.IGNORECASE)
_WITH_A_POINT = re.compile(r"[-+]?\d*\.\d+(e[-+]?\d+)?", re.IGNORECASE)
_MAY_HAVE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_GUARD_AGAINST_A_FORMULA = re.compile(r"^'(?=\s*[=+\-@])")


def read_table(path: Path, headers: Collection[str]) -> Source:
    """Read a CSV or TSV file. Its header is the first line of several cells that has one of `headers`."""
    keys = set(map(key_of, headers))

    def known(cells: list[str]) -> list[str]:
        named = [cell for cell in cells if key_of(cell) in keys]
        is_a_title = len(list(filter(None, cells))) < 2
        return [] if is_a_title else named

    def complain(cells: list[str]) -> InputError:
        return no_parameters(path.name, cells)

    rows: list[dict[str, str]] = []
    columns: list[str] = []
    try:
        for _, row in table_records(partial(open_text, path, None), path.name, ",", Wanted(known, complain)):
            columns = columns or list(filter(None, row))
            rows.append(_without_empty_cells(row))
            require_few_enough(len(rows), path.name)
    except UnicodeError:
        raise InputError(f"{path} is neither a database nor UTF-8 text. Save a table as CSV, in UTF-8.") from None
    except (OSError, EOFError) as error:
        raise InputError(f"Cannot read {path}: {error}.") from None
    if _has_decimal_commas(rows):
        rows = [{column: _with_a_point(cell) for column, cell in row.items()} for row in rows]

    state = first_column(STATE_COLUMNS, columns) or ""
    records = [Record(_unpacked(row), state=row.get(state, "")) for row in rows]
    return Source(name=path.name, columns=list(dict.fromkeys(columns + columns_of(records))), records=records)


def _without_empty_cells(row: dict[str, str]) -> dict[str, str]:
    return {column: _tidied(cell) for column, cell in row.items() if column and cell.strip()}


def _tidied(cell: str) -> str:
    return _GUARD_AGAINST_A_FORMULA.sub("", cell.strip()).replace("\N{MINUS SIGN}", "-")


def _has_decimal_commas(rows: list[dict[str, str]]) -> bool:
    """Return whether some number can be read only so, and none has a decimal point."""
    texts = {cell for row in rows for cell in row.values()}
    is_sure = any(_WITH_A_COMMA.fullmatch(text) and not _MAY_HAVE_THOUSANDS.fullmatch(text) for text in texts)
    return is_sure and not any(map(_WITH_A_POINT.fullmatch, texts))


def _with_a_point(cell: str) -> str:
    return cell.replace(",", ".") if _WITH_A_COMMA.fullmatch(cell) else cell


def _unpacked(row: dict[str, str]) -> dict[str, Any]:
    cells = dict(row)
    for column in _PACKED_COLUMNS:
        packed = read_value(row.get(column))
        if isinstance(packed, dict):
            cells |= prefixed(f"{column}.", packed)
    return cells
