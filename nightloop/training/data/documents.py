"""Reading text, JSON Lines and Parquet files as streams of documents."""

import gzip
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from nightloop.errors import InputError

MARK = "<|endoftext|>"
FOLDER_SUFFIXES = (".txt", ".md", ".jsonl", ".ndjson", ".parquet")
BLOCK_CHARACTERS = 2**20
MAX_RECORD_CHARACTERS = 2**26

Stream = Iterator[str | None]
"""Pieces of text, with None where a document ends. No document has to fit in memory."""


@dataclass(frozen=True)
class Source:
    path: Path
    heading: str | None = None
    """If set, rows are lines, and one that matches this pattern opens a document."""

    @property
    def suffix(self) -> str:
        return Path(self.path.name.lower().removesuffix(".gz")).suffix

    def open(self) -> TextIO:
        if self.path.suffix.lower() == ".gz":
            return gzip.open(self.path, "rt", encoding="utf-8-sig")
        return self.path.open(encoding="utf-8-sig")


def read_documents(source: Source, text_field: str) -> Stream:
    try:
        if source.suffix in (".csv", ".tsv"):
            raise InputError(f"{source.path} is a table. Save its text column as .jsonl, .parquet or .txt.")
        if source.suffix == ".parquet":
            yield from _from_rows(_parquet_rows(source.path, text_field), source.heading)
        elif source.suffix in (".jsonl", ".ndjson", ".json"):
            yield from _from_rows(_json_rows(source, text_field), source.heading)
        else:
            yield from _from_text(source)
    except UnicodeDecodeError:
        raise _not_text(source.path) from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {source.path}: {error}.") from None
    yield None


def _not_text(path: Path) -> InputError:
    return InputError(f"{path} is not UTF-8 text. Save it as UTF-8, or leave it out of task.data.")


def _from_text(source: Source) -> Stream:
    held = ""  # the end of a block may be the start of a mark
    with source.open() as file:
        while block := file.read(BLOCK_CHARACTERS):
            if "\0" in block:  # UTF-16 and many binary files are valid UTF-8
                raise _not_text(source.path)
            *ended, rest = (held + block).split(MARK)
            for piece in ended:
                yield from (piece, None)
            yield rest[: -len(MARK)]
            held = rest[-len(MARK) :]
    yield held


def _from_rows(rows: Iterable[str], heading: str | None) -> Stream:
    for row in rows:
        if heading is None or re.fullmatch(heading, row):
            yield None
        yield row.replace("\r\n", "\n")


def _find_field(names: Iterable[str], text_field: str, where: str) -> str:
    names = list(names)
    if text_field in names:
        return text_field
    matches = [name for name in names if name.strip().lower() == text_field.lower()]
    if len(matches) != 1:
        found = ", ".join(names)[:200] or "nothing"
        raise InputError(f"{where} has no field {text_field!r}, only: {found}. Set task.text_field.")
    return matches[0]


def _json_rows(source: Source, text_field: str) -> Iterator[str]:
    with source.open() as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARACTERS), ""), 1):
            where = f"{source.path}:{number}"
            if len(line) == MAX_RECORD_CHARACTERS:
                raise InputError(f"{where} has {MAX_RECORD_CHARACTERS:,} characters or more. Split the record.")
            if "\0" in line:
                raise _not_text(source.path)
            if line.strip() and (text := _json_text(line, text_field, where)):
                yield text


def _json_text(line: str, text_field: str, where: str) -> str | None:
    mend = f'Each line must be one object, such as {{"{text_field}": "..."}}.'
    try:
        record = json.loads(line.removeprefix("\ufeff"))  # joined files keep a BOM at each seam
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not JSON ({getattr(error, 'msg', error)}). {mend}") from None
    if not isinstance(record, dict):
        raise InputError(f"{where} is not a JSON object. {mend}")
    text = record[_find_field(record, text_field, where)]
    if text is not None and not isinstance(text, str):
        raise InputError(f"{where}: {text_field!r} is not a string. {mend}")
    if text and (half := re.search("[\ud800-\udfff]", text)):
        raise InputError(f"{where} holds half a character, {half[0]!r}. Mend or remove the record.")
    return text


def _parquet_rows(path: Path, text_field: str) -> Iterator[str]:
    import pyarrow
    import pyarrow.parquet

    try:
        # With a buffer, a column is read page by page instead of a whole row group at a time.
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            column = _find_field(file.schema_arrow.names, text_field, str(path))
            for batch in file.iter_batches(batch_size=256, columns=[column], use_threads=False):
                for text in batch.column(0).drop_null().to_pylist():
                    if not isinstance(text, str):
                        raise InputError(f"{path}: column {column!r} does not hold text. Set task.text_field.")
                    yield text
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a whole Parquet file: {error}") from None
