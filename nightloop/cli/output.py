"""Printing. Results go to standard output and all else to standard error. Markup is off, so names stay text."""

import json
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer
from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.segment import Segments
from rich.table import Table
from rich.text import Text

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON value and nothing else.")]
HALF_A_DAY = 12 * 3600
COLUMN_GAP = 2
NARROWEST_NOTE = 40
NOTE_INDENT = 4
PIPE_WIDTH = 400
"""A pipe or a file has no width of its own, and its reader wants each row on one line."""

console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else PIPE_WIDTH)
progress_console = Console(markup=False, highlight=False, emoji=False, stderr=True)


def say(text: str = "", style: str | None = None) -> None:
    """Print on standard output."""
    console.print(text, style=style, soft_wrap=True)


def complain(text: str, style: str | None = "red") -> None:
    """Print on standard error."""
    progress_console.print(text, style=style, soft_wrap=True)


def print_heading(text: str) -> None:
    say(f"\n{text}", style="bold")


@contextmanager
def working(text: str = "Working") -> Iterator[Callable[[str], None]]:
    """Show a spinner on a terminal, and yield the function that changes its words."""
    with progress_console.status(Text(text)) as spinner:
        yield lambda words: spinner.update(Text(words))


def printable(text: str) -> str:
    """Remove the control characters by which a model's words or a file's name could command a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Build a table. A header that starts with > heads a column of numbers, and only the last column wraps."""
    result = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        result.add_column(
            header.lstrip(">"),
            justify="right" if header.startswith(">") else "left",
            no_wrap=header != headers[-1],
            overflow="fold",
        )
    for row in rows:
        result.add_row(*map(_cell_text, row))
    return result


def _cell_text(cell: object) -> str:
    return "" if cell is None else str(cell)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table without the spaces with which Rich pads its lines."""
    print("\n".join(_drawn_lines(table(headers, rows))))


def print_table_with_notes(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a table whose last column is long. If the terminal leaves that no room, each note stands under its row."""
    # Rich takes longer over a row than all else that a list of trials needs, so it gets only the notes that wrap.
    heading, *lines = _aligned(headers[:-1], [row[:-1] for row in rows])
    notes = [_cell_text(row[-1]) for row in rows]
    indent = cell_len(heading)
    room = console.width - indent
    longest = max(cell_len(_on_one_line(note)) for note in [headers[-1], *notes])
    if room >= min(NARROWEST_NOTE, longest):
        drawn = [_bold(heading + headers[-1])]
        for line, note in zip(lines, notes, strict=True):
            first, *others = _wrapped(note, room)
            drawn += [line + first, *(" " * indent + other for other in others)]
    else:
        drawn = [_bold(heading)]
        for line, note in zip(lines, map(_on_one_line, notes), strict=True):
            drawn.append(line)
            if note:
                drawn += _drawn_lines(Padding.indent(Text(note, style="dim"), NOTE_INDENT))
    print("\n".join(line.rstrip() for line in drawn))


def _aligned(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    """Lay columns out as `table` does, with a gap after each. The first line is the heading."""
    columns = []
    for place, header in enumerate(headers):
        cells = [header.lstrip(">"), *(_on_one_line(_cell_text(row[place])) for row in rows)]
        width = max(map(cell_len, cells))
        spaces = (" " * (width - cell_len(cell)) for cell in cells)
        sides = (spaces, cells) if header.startswith(">") else (cells, spaces)
        columns.append([left + right + " " * COLUMN_GAP for left, right in zip(*sides, strict=True)])
    return ["".join(cells) for cells in zip(*columns, strict=True)]


def _on_one_line(text: str) -> str:
    return " ".join(text.split())


def _wrapped(note: str, width: int) -> list[str]:
    if note.isprintable() and cell_len(note) <= width:
        return [note]
    return _drawn_lines(Text(note, overflow="fold"), width) or [""]


def _bold(line: str) -> str:
    with console.capture() as drawn:
        say(line.rstrip(), style="bold")
    return drawn.get().rstrip()


def _drawn_lines(drawing: RenderableType, width: int | None = None) -> list[str]:
    """Draw something for the console, or else as if that had this width."""
    segments = console.render(drawing, console.options.update_width(width or console.width))
    with console.capture() as drawn:
        console.print(Segments(segments), crop=False)
    return [line.rstrip() for line in drawn.get().splitlines()]


def print_facts(facts: Mapping[str, object]) -> None:
    """Print one `label  value` line for each. Those whose value is None are left out."""
    width = max(map(len, facts))
    for label, value in facts.items():
        if value is not None:
            say(f"{label:<{width}}  {value}")


def clock_time(moment: float) -> str:
    """Write a moment in local time, with its date unless it is near."""
    local = time.localtime(moment)
    if abs(moment - time.time()) < HALF_A_DAY:
        return time.strftime("%H:%M:%S", local)
    return time.strftime("%d %b %H:%M", local)
