"""Writes commands.md from the program's own help: python docs/commands.py"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from nightloop.cli.main import app

INTRODUCTION = """# Commands

This page is the program's own help, written out by `python docs/commands.py`.

With `--json` a command prints one JSON value and nothing else. The exit status is 0, also after Ctrl-C has stopped a
search; 1 if the work failed; 2 for bad input.
"""


def sections(command: Any, name: str, parent: Any = None) -> Iterator[str]:
    context = command.context_class(command, parent, name, terminal_width=110, max_content_width=110)
    yield f"\n## {context.command_path}\n\n```text\n{command.get_help(context)}\n```\n"
    for inner_name, inner in getattr(command, "commands", {}).items():
        yield from () if inner.hidden else sections(inner, inner_name, context)


def page() -> str:
    return INTRODUCTION + "".join(sections(typer.main.get_command(app), "nightloop"))


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page(), "utf-8")
