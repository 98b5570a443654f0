"""Tables in the formats that connectomes come in, read in batches."""

import csv
import gzip
import io
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.ipc
import pyarrow.parquet

from nightloop.errors import InputError
from nightloop.text import key_of

TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
SUFFIXES = (*TEXT_SUFFIXES, ".feather", ".arrow", ".parquet", ".zip")
TITLE_LINES = 50
LONGEST_LINE = 2**22
LARGEST_BLOCK = 8 * LONGEST_LINE
"""In bytes. A block has at most twice the longest line's characters."""
PARQUET_BATCH_ROWS = 2**20
SEPARATORS = ",\t;|"
UNNAMED_COLUMNS = ["pre", "post", "weight"]
MATRIX = "(matrix)"
Opener = Callable[[], IO[bytes]]
_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    """A table whose header has been read, and whose rows can be."""

    name: str
    columns: list[str]
    """For a dense matrix, MATRIX and then the ids. A last name is empty if the lines end with a separator."""
    _read: Callable[[list[str]], Iterator[Any]]

    @property
    def is_matrix(self) -> bool:
        return self.columns[:1] == [MATRIX]

    def column(self, *names: str) -> str | None:
        """Return the first of these columns that it has, as it spells it."""
        for key in map(key_of, names):
            for column in self.columns:
                if key_of(column) == key:
                    return column
        return None

    def batches(self, columns: list[str]) -> Iterator[Any]:
        counts = Counter(map(key_of, self.columns))
        repeated = [column for column in columns if counts[key_of(column)] > 1]
        if repeated:
            raise InputError(f"{self.name} has two columns {repeated[0]}. Rename one.")
        with reading(self.name):
            yield from self._read(list(dict.fromkeys(columns)))


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Turn the libraries' errors into one that names the file."""
    try:
        yield
    except UnicodeDecodeError:
        raise InputError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    except (pa.ArrowException, OSError, EOFError, zlib.error, zipfile.BadZipFile, csv.Error) as error:
        cause = re.sub(r"Row #\d+: ", "", str(error))  # Arrow counts from the start of a block
        raise InputError(f"Cannot read {name}: {cause[:300]}.") from None


def suffix_of(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def tables_in(path: Path, known: Collection[str]) -> list[Table]:
    """Open the tables of a file, a zip or a folder. A header is told from a title by the `known` names of columns."""
    if path.is_dir():
        files = [file for file in sorted(path.iterdir()) if file.is_file() and _is_table(file.name)]
        return [table for file in files for table in tables_in(file, known)]
    suffix = suffix_of(path.name)
    with reading(path):
        if suffix == ".zip":
            archive = zipfile.ZipFile(path)
            names = [name for name in archive.namelist() if Path(name).suffix in TEXT_SUFFIXES and _is_table(name)]
            return [_text_table(f"{path}/{name}", partial(archive.open, name), known) for name in names]
        if suffix == ".parquet":
            return [_parquet_table(path)]
        if suffix in (".feather", ".arrow"):
            return [_feather_table(path)]
        opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
        return [_text_table(str(path), partial(opener, path, "rb"), known)]


def _is_table(name: str) -> bool:
    return suffix_of(name) in SUFFIXES and not Path(name).name.startswith(".")


def _parquet_table(path: Path) -> Table:
    file = pyarrow.parquet.ParquetFile(path)

    def read(columns: list[str]) -> Iterator[Any]:
        return file.iter_batches(PARQUET_BATCH_ROWS, columns=columns)

    return Table(str(path), file.schema_arrow.names, read)


def _feather_table(path: Path) -> Table:
    names = pyarrow.ipc.open_file(path).schema.names

    def read(columns: list[str]) -> Iterator[Any]:
        options = pyarrow.ipc.IpcReadOptions(included_fields=list(map(names.index, columns)))
        file = pyarrow.ipc.open_file(pa.OSFile(str(path)), options=options)
        return map(file.get_batch, range(file.num_record_batches))

    return Table(str(path), names, read)


def _text_table(name: str, opener: Opener, known: Collection[str]) -> Table:
    with io.TextIOWrapper(opener(), "utf-8-sig") as file:
        lines = [file.readline(LONGEST_LINE) for _ in range(TITLE_LINES)]
    if "\0" in lines[0]:
        raise InputError(f"{name} is not UTF-8 text. Save it as UTF-8.")
    layout = _find_layout(lines, set(map(key_of, known)))

    def read(wanted: list[str]) -> Iterator[Any]:
        # A header's names may repeat or be empty, so pyarrow is given the columns' numbers.
        numbers = [str(number) for number in range(len(layout.columns))]
        wanted_numbers = [numbers[layout.columns.index(column)] for column in wanted]
        # Arrow's own threads must never hold a Python object: one that lets go of it at exit aborts the process.
        # So Python reads the file, and each block is parsed on this thread, from memory that is Arrow's.
        read_options = pyarrow.csv.ReadOptions(column_names=numbers, block_size=LARGEST_BLOCK, use_threads=False)
        parse_options = pyarrow.csv.ParseOptions(
            delimiter=layout.separator,
            newlines_in_values=True,
            invalid_row_handler=_skip_if_empty,
        )
        convert_options = pyarrow.csv.ConvertOptions(
            include_columns=wanted_numbers,
            column_types=dict.fromkeys(wanted_numbers, pa.string()),
        )
        for block in _blocks_of_rows(opener, layout):
            table = pyarrow.csv.read_csv(_in_arrows_memory(block), read_options, parse_options, convert_options)
            yield from table.rename_columns(wanted).to_batches()

    return Table(name, layout.columns, read)


def _blocks_of_rows(opener: Opener, layout: "_Layout") -> Iterator[bytes]:
    """Read a text table's rows, some megabytes at a time. No row is cut in two."""
    with io.TextIOWrapper(opener(), "utf-8-sig", errors="surrogateescape", newline="") as file:
        for _ in range(layout.lines_above):
            file.readline(LONGEST_LINE)
        rest = ""
        while more := file.read(LONGEST_LINE):
            text = rest + more
            end = _end_of_whole_rows(text, layout.separator)
            rest = text[end:]
            if len(rest) > LONGEST_LINE:
                raise csv.Error(f"a row has over {LONGEST_LINE:,} characters, or a quotation mark is never closed")
            if end:
                yield text[:end].encode(errors="surrogateescape")
        if rest:
            yield rest.encode(errors="surrogateescape")


def _end_of_whole_rows(text: str, separator: str) -> int:
    """Find the end of the last line break that is not inside a quoted cell."""
    if '"' not in text:
        return max(text.rfind("\n"), text.rfind("\r")) + 1
    within_cell = rf"[^{re.escape(separator)}\r\n]"
    quoted_cell = rf'(?<!{within_cell})"(?:[^"]++|"")*+"'
    stray_quote = rf'(?<={within_cell})"'
    rows = re.match(rf'(?:(?:[^"\r\n]++|{quoted_cell}|{stray_quote})*+[\r\n])*+', text)
    assert rows  # it may be empty
    return rows.end()


def _in_arrows_memory(content: bytes) -> Any:
    copy = pa.BufferOutputStream()
    copy.write(content)
    return pa.BufferReader(copy.getvalue())


def _skip_if_empty(row: Any) -> str:
    """Tell pyarrow what to do with a row that has the wrong number of cells."""
    is_empty_or_comment = re.fullmatch(r'[\s,;|"\x1a]*(#.*)?', row.text)
    return "skip" if is_empty_or_comment else "error"


@dataclass(frozen=True, kw_only=True)
class _Layout:
    """Where a text table's rows begin, and how they are divided."""

    lines_above: int
    separator: str
    columns: list[str]


def _find_layout(lines: list[str], known: set[str]) -> _Layout:
    """Find the header among a file's first lines. If no line has a name that we know, the widest is taken."""
    widest = _Layout(lines_above=0, separator=",", columns=[])
    for number, line in enumerate(lines):
        separator = _separator_of(line)
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
        filled = [cell for cell in cells if cell]
        if len(filled) < 2 or line.startswith("#"):
            continue
        as_header = _Layout(lines_above=number + 1, separator=separator, columns=cells)
        if _is_header(cells, separator, known):
            return as_header
        ids = cells[1:] if cells[-1] else cells[1:-1]  # a line may end with a separator
        if not cells[0] and all(map(_NUMBER.fullmatch, ids)):
            return replace(as_header, columns=[MATRIX, *cells[1:]])
        if all(map(_NUMBER.fullmatch, cells)):  # the rows have begun
            has_header = len(widest.columns) == len(cells)
            if has_header or len(cells) > len(UNNAMED_COLUMNS):
                return widest
            return _Layout(lines_above=number, separator=separator, columns=UNNAMED_COLUMNS[: len(cells)])
        if len(cells) > len(widest.columns):
            widest = as_header
    return widest


def _separator_of(line: str) -> str:
    commonest = max(SEPARATORS, key=line.count)
    return commonest if commonest in line else " "


def _is_header(cells: list[str], separator: str, known: set[str]) -> bool:
    named = [cell for cell in cells if key_of(cell) in known]
    if separator == " ":  # a title may well have words such as `from` and `to`
        return len(named) == len(cells)
    return len(named) >= 2 or (len(named) == 1 and all(cells))
