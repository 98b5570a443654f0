"""The files that a model is shown and may edit. They come from the code store, and never from the user's tree."""

import os
from codecs import BOM_UTF8
from collections import defaultdict
from collections.abc import Callable, Iterable

from nightloop.errors import InputError
from nightloop.runs.code.names import is_within
from nightloop.runs.code.protect import files_under
from nightloop.runs.code.store import Code
from nightloop.runs.secrets import MASK
from nightloop.runs.workspace import Workspace


class ShownFile:
    """A text file as a model sees it: with plain line ends, and with its secrets masked."""

    def __init__(self, content: bytes, mask_line: Callable[[str], str]) -> None:
        self._has_bom = content.startswith(BOM_UTF8)
        self._line_end = "\r\n" if b"\r\n" in content else "\n"
        self._originals: dict[str, list[str]] = defaultdict(list)
        """For each line that has a mask in it, the lines that it stands for, in order."""
        shown_lines = []
        for line in content.decode("utf-8-sig").replace("\r\n", "\n").split("\n"):
            shown = mask_line(line)
            if MASK in shown:
                self._originals[shown].append(line)
            shown_lines.append(shown)
        self.text = "\n".join(shown_lines)

    def content_for(self, edited: str) -> bytes:
        """Return the file that an edited `text` stands for, with its secrets and its line ends back."""
        originals = {shown: iter(lines) for shown, lines in self._originals.items()}
        lines = []
        for line in edited.split("\n"):
            original = next(originals.get(line, iter(())), None) if MASK in line else line
            if original is None:
                raise InputError(f"A line with {MASK} in it hides a secret. Leave such lines exactly as they are.")
            lines.append(original)
        return self._line_end.join(lines).encode("utf-8-sig" if self._has_bom else "utf-8", "replace")


def editable_files(workspace: Workspace, code: Code, patterns: Iterable[str]) -> dict[str, bytes]:
    """Return the files of a snapshot that some patterns match, by name.

    A snapshot has no secret file and no data. Protected files, links and what is not UTF-8 text are left out too.
    """
    tree = workspace.tree
    patterns = list(patterns)
    listed = tree.matching(patterns) | tree.names_of(patterns)
    protected = _protected_paths(workspace)
    files = {}
    for name, entry in workspace.store.files(code).items():
        is_listed = "." in listed or is_within(name, listed)
        if is_listed and entry.kind != "link" and os.path.realpath(tree.root / name) not in protected:
            content = workspace.store.get(entry.digest)
            if _is_text(content):
                files[name] = content
    return files


def _protected_paths(workspace: Workspace) -> set[str]:
    home = workspace.tree.home
    patterns = workspace.config.task.protected_patterns
    names = {name for pattern in patterns for name in files_under(home, pattern, workspace.storage)}
    return {os.path.realpath(home / name) for name in [*names, *patterns]}


def _is_text(content: bytes) -> bool:
    try:
        content.decode()
    except UnicodeDecodeError:
        return False
    return b"\0" not in content
