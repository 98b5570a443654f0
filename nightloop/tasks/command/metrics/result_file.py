"""The score in a file that a program wrote: in any format that it might print, or as a bare number."""

import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import yaml

from nightloop.runs.ledger.records import Point
from nightloop.tasks.command.metrics.cells import is_numeric
from nightloop.tasks.command.metrics.messages import Messages
from nightloop.tasks.command.metrics.others import OtherMetrics
from nightloop.tasks.command.metrics.reader import MetricReader, Score
from nightloop.tasks.command.metrics.readings import Report, read_value

PIECE_BYTES = 2**16
LARGEST_WATCHED_BYTES = 2**18


def read_result_file(path: Path, messages: Messages, where: str) -> Score:
    reader = _reader_of(path, messages)
    sample, _ = _beginning_of(path)
    if not reader.has_found_anything and not messages.pattern:
        reader.note(_bare_number(sample.strip()))
    if not reader.has_found_anything:
        raise messages.not_found(where, sample)
    return reader.score(messages, where)


def curve_in_file(path: Path, messages: Messages) -> list[Point]:
    """The values of the metric so far. A file that is too large to read again and again gives none."""
    if path.stat().st_size > LARGEST_WATCHED_BYTES:
        return []
    return _reader_of(path, messages).curve.points()


def metrics_in_file(path: Path, others: OtherMetrics) -> dict[str, float]:
    for piece in _pieces(path, follows_yaml=True):
        others.feed_output(piece)
    return others.read()


def _reader_of(path: Path, messages: Messages) -> MetricReader:
    reader = MetricReader(messages.name, messages.pattern)
    for piece in _pieces(path, follows_yaml=not messages.pattern):
        reader.feed(piece)
    return reader


def _beginning_of(path: Path) -> tuple[str, str]:
    """The text that the file begins with, and its encoding."""
    with path.open("rb") as file:
        start = file.read(PIECE_BYTES)
    encoding = json.detect_encoding(start)
    return start.decode(encoding, "replace"), encoding


def _pieces(path: Path, follows_yaml: bool) -> Iterator[bytes]:
    """The file as a stream of UTF-8, which an empty piece ends."""
    beginning, encoding = _beginning_of(path)
    if follows_yaml and path.suffix.lower() in (".yaml", ".yml") and path.stat().st_size < PIECE_BYTES:
        yield _as_json(beginning).encode()
    else:
        with path.open(encoding=encoding, errors="replace") as text:
            for piece in iter(partial(text.read, PIECE_BYTES), ""):
                yield piece.encode()
    yield b""


def _as_json(text: str) -> str:
    """YAML's nesting in a form that the reader knows, so that the outer key wins. What is no YAML stays as it is."""
    if re.search(r"[ \[]\*\w", text):  # an alias, which may stand for a document of any size
        return text
    try:
        return "\n".join(json.dumps(document) for document in yaml.load_all(text, yaml.BaseLoader))
    except (yaml.YAMLError, RecursionError):
        return text


def _bare_number(content: str) -> Report | None:
    is_one_number = len(content.split()) == 1 and is_numeric(content.strip('"').replace(",", ""))
    return Report([read_value(content)]) if is_one_number else None
