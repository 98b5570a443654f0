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
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.ipc
import pyarrow.parquet

from nightloop.errors import InputError

TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
SUFFIXES = (*TEXT_SUFFIXES, ".feather", ".arrow", ".parquet", ".zip")
TITLE_LINES, LONGEST_LINE = 50, 2**22
MATRIX = "(matrix)"
Opener = Callable[[], IO[bytes]]
_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?", re.IGNORECASE)


def key_of(column: str) -> str:
    """`Pre Root ID` and `pre_root_id` are one name."""
    return re.sub(r"[\W_]", "", column.lower())


@dataclass(frozen=True)
class Table:
    name: str
    columns: list[str]
    """For a dense matrix, MATRIX and then the ids."""
    _read: Callable[[list[str]], Iterator[Any]]

    def column(self, *keys: str) -> str | None:
        """The first of these that it has."""
        return next((column for key in keys for column in self.columns if key_of(column) == key_of(key)), None)

    def batches(self, columns: list[str]) -> Iterator[Any]:
        counts = Counter(map(key_of, self.columns))
        if repeated := [column for column in columns if counts[key_of(column)] > 1]:
            raise InputError(f"{self.name} has two columns {repeated[0]}. Rename one.")
        with reading(self.name):
            yield from self._read(list(dict.fromkeys(columns)))


@contextmanager
def reading(name: object) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise InputError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    except (pa.ArrowException, OSError, EOFError, zlib.error, zipfile.BadZipFile, csv.Error) as error:
        raise InputError(f"Cannot read {name}: {str(error)[:300]}.") from None


def suffix_of(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def tables_in(path: Path, known: Collection[str]) -> list[Table]:
    """Those of a file, a zip or a folder. A header is told from a title by the `known` names of columns."""
    if path.is_dir():
        files = [file for file in sorted(path.iterdir()) if file.is_file() and _is_table(file.name)]
        return [table for file in files for table in tables_in(file, known)]
    with reading(path):
        if (suffix := suffix_of(path.name)) == ".zip":
            archive = zipfile.ZipFile(path)
            names = [name for name in archive.namelist() if Path(name).suffix in TEXT_SUFFIXES and _is_table(name)]
            return [_text_table(f"{path}/{name}", partial(archive.open, name), known) for name in names]
        if suffix == ".parquet":
            file = pyarrow.parquet.ParquetFile(path)
            return [
                Table(str(path), file.schema_arrow.names, lambda columns: file.iter_batches(2**20, columns=columns))
            ]
        if suffix in (".feather", ".arrow"):
            return [_feather_table(path)]
        opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
        return [_text_table(str(path), partial(opener, path, "rb"), known)]


def _is_table(name: str) -> bool:
    return suffix_of(name) in SUFFIXES and not Path(name).name.startswith(".")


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
    skipped, separator, columns = _layout(lines, set(map(key_of, known)))

    def read(wanted: list[str]) -> Iterator[Any]:
        places = [str(columns.index(column)) for column in wanted]
        with opener() as file:
            batches = pyarrow.csv.open_csv(
                file,
                pyarrow.csv.ReadOptions(
                    skip_rows=skipped, column_names=list(map(str, range(len(columns)))), block_size=LONGEST_LINE
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=separator, newlines_in_values=True, invalid_row_handler=_skip_if_empty
                ),
                pyarrow.csv.ConvertOptions(include_columns=places, column_types=dict.fromkeys(places, pa.string())),
            )
            yield from (batch.rename_columns(wanted) for batch in batches)

    return Table(name, columns, read)


def _skip_if_empty(row: Any) -> str:
    return "skip" if re.fullmatch(r'[\s,;|"\x1a]*(#.*)?', row.text) else "error"


def _layout(lines: list[str], known: set[str]) -> tuple[int, str, list[str]]:
    """How many lines come before the rows, the separator, and the columns."""
    unknown: tuple[int, str, list[str]] = (0, ",", [])
    for number, line in enumerate(lines):
        separator = max(",\t;|", key=line.count) if re.search(r"[,\t;|]", line) else " "
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
        if sum(map(bool, cells)) < 2 or line.startswith("#"):
            continue
        named = sum(key_of(cell) in known for cell in cells)
        if named >= (len(cells) if separator == " " else 2) or (named and separator != " " and all(cells)):
            return number + 1, separator, cells
        if not cells[0] and all(map(_NUMBER.fullmatch, cells[1:])):
            return number + 1, separator, [MATRIX, *cells[1:]]
        if all(map(_NUMBER.fullmatch, cells)):
            bare = len(cells) <= 3 and len(unknown[2]) != len(cells)
            return (number, separator, ["pre", "post", "weight"][: len(cells)]) if bare else unknown
        unknown = unknown if len(unknown[2]) >= len(cells) else (number + 1, separator, cells)
    return unknown
