"""The records of a CSV or TSV file, whose header names their fields."""

import csv
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, TextIO

from nightloop.errors import InputError
from nightloop.training.data.records import fields_among, no_text_field
from nightloop.training.data.text_file import MAX_RECORD_CHARACTERS, read_lines

SEPARATORS = ",\t;|"
MOST_TITLE_LINES = 50
LONGEST_HEADER = 2**16
_PADDING = " \t\n\x1a"  # some Windows programs end a file with Ctrl-Z


class Wanted(NamedTuple):
    """The columns that a table is read for. They tell its header from a title."""

    among: Callable[[list[str]], Sequence[str]]
    """Gives those of a line's cells that name one."""
    complain: Callable[[list[str]], InputError]
    """Gives the error for a table without them, from the cells of its first line."""


@dataclass(frozen=True, kw_only=True)
class _Header:
    """The line that names a table's columns."""

    line: int
    columns: list[str]
    separator: str
    is_spaced: bool
    """Whether a space follows each separator, as in a table that was typed."""


def csv_records(
    open_file: Callable[[], TextIO], name: str, usual_separator: str, text_field: str
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each row of a table of texts as a record, after the words for where it is."""

    def text_columns(cells: list[str]) -> Sequence[str]:
        fields = fields_among(tuple(cells), text_field)
        return fields.names if fields.hold_text else ()

    wanted = Wanted(text_columns, complain=lambda cells: no_text_field(name, cells, text_field))
    return table_records(open_file, name, usual_separator, wanted)


def table_records(
    open_file: Callable[[], TextIO], name: str, usual_separator: str, wanted: Wanted
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each row of any table as a record, after the words for where it is."""
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    with open_file() as file:
        first_lines = [line[:LONGEST_HEADER] for line in islice(read_lines(file, name), MOST_TITLE_LINES)]
    if not "".join(first_lines).strip():
        return
    header = _find_header(first_lines, usual_separator, wanted, name)
    quoting: Any = csv.QUOTE_MINIMAL
    if header.separator == "\t" and _has_bare_quotes(open_file, name, header):
        quoting = csv.QUOTE_NONE

    with open_file() as file:
        rows = _rows(file, name, header, quoting)
        where = f"{name}:{header.line + 1}"
        try:
            for cells in rows:
                if "".join(cells).strip(_PADDING) and cells != header.columns:  # joined files repeat the header
                    yield where, _record(cells, header.columns, where)
                where = f"{name}:{header.line + rows.line_num + 1}"
        except csv.Error as error:
            mend = "Put a cell that has quotation marks in quotes, and double the marks inside it."
            raise InputError(f"{where} is not a whole row ({error}). {mend}") from None


def _rows(file: TextIO, name: str, header: _Header, quoting: Any) -> Any:
    lines = islice(read_lines(file, name), header.line, None)
    return csv.reader(
        lines, delimiter=header.separator, quoting=quoting, skipinitialspace=header.is_spaced, strict=True
    )


def _has_bare_quotes(open_file: Callable[[], TextIO], name: str, header: _Header) -> bool:
    """Tell the two kinds of TSV apart: spreadsheets quote cells as in CSV, and scripts write each as it is."""
    with open_file() as file:
        try:
            for _ in _rows(file, name, header, csv.QUOTE_MINIMAL):
                pass
        except csv.Error as error:
            return "expected after" in str(error)  # text after a closing quote, which no quoting program writes
    return False


def _record(cells: list[str], columns: list[str], where: str) -> dict[str, str]:
    is_short = any(columns[len(cells) :])
    is_long = any(cell.strip() for cell in cells[len(columns) :])
    if is_short or is_long:
        raise InputError(
            f"{where} has {len(cells)} cells, where the header has {len(columns)}. "
            "Put a text in quotes if it holds a separator or a line break."
        )
    return dict(zip(columns, cells, strict=False))


def _find_header(lines: list[str], usual_separator: str, wanted: Wanted, name: str) -> _Header:
    for separator in dict.fromkeys(usual_separator + SEPARATORS):
        widest_above = 0
        for number, line in enumerate(lines, 1):
            cells = _cells(line, separator)
            known = wanted.among(cells)
            # Below another row as wide, `text` is a value and not a column's name.
            if known and len(cells) > widest_above:
                repeated = [column for column in known if cells.count(column) > 1]
                if repeated:
                    raise InputError(f"{name} has two columns {repeated[0]!r}. Rename one.")
                return _Header(line=number, columns=cells, separator=separator, is_spaced=f"{separator} " in line)
            is_title = line.startswith("#") or len(cells) == 1 or not all(cells[1:])  # a first column may lack a name
            if not is_title:
                widest_above = max(widest_above, len(cells))
    first_line = next(line for line in lines if line.strip())
    raise wanted.complain(_cells(first_line, max(SEPARATORS, key=first_line.count)))


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
