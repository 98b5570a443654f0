"""Sorting the files of a working tree into code and data. This is done before every trial."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from nightloop.runs.code.git import unignored_names
from nightloop.runs.code.names import PROGRAM, TOOL_FILES, is_environment, is_within
from nightloop.runs.secrets import is_secret_file

LARGEST_CODE_FILE = 4 * 2**20
MOST_ENTRIES_IN_A_CODE_FOLDER = 1000
"""A folder with more entries than this is data, unless git says otherwise."""

_Unignored = set[str] | None
"""The names that git does not ignore, or None outside a repository."""


@dataclass
class Survey:
    """Which of a tree's files are code and which are data, by name."""

    code: dict[str, int] = field(default_factory=dict)
    """The files and links that are code, with their sizes."""
    code_links: list[str] = field(default_factory=list)
    """Those of them that are links."""
    data: list[str] = field(default_factory=list)
    """The files, links and whole folders that are data."""
    secrets: list[str] = field(default_factory=list)
    """The secret files that lie among the code. They are data too."""
    repositories: list[str] = field(default_factory=list)
    """Each `.git`."""
    code_only: list[str] = field(default_factory=list)
    """The outermost entries that are, or hold, only code and tool files. With these hidden, the data are left."""


def take_survey(root: Path, *, config: str | None, storage: str | None, inputs: Collection[str]) -> Survey:
    """Sort a tree's files. loop.yaml, the storage folder and what `task.inputs` matches are given by name."""
    sorter = _Sorter(root, config=config, storage=storage, inputs=inputs)
    sorter.sort_entries("", unignored_names(root, ""))
    return sorter.survey


class _Sorter:
    """One walk over a tree, which fills in a survey."""

    def __init__(self, root: Path, *, config: str | None, storage: str | None, inputs: Collection[str]) -> None:
        self.survey = Survey()
        self._root = root
        self._config = config
        self._storage = storage
        self._inputs = inputs

    def sort_entries(self, prefix: str, unignored: _Unignored) -> bool:
        """Sort the entries of the folder whose names begin with `prefix`, and return whether it holds any data."""
        with os.scandir(self._root / prefix) as listing:
            entries = list(listing)
        code_only = []
        for entry in entries:
            name = prefix + entry.name
            has_data = self._sort_entry(entry, name, unignored)
            if not has_data:
                code_only.append(name)

        # An empty folder counts as data, since no snapshot would have it.
        holds_data = len(code_only) < len(entries) or not entries
        is_root = not prefix
        if holds_data or is_root:  # otherwise the folder is listed as a whole
            self.survey.code_only += code_only
        return holds_data

    def _sort_entry(self, entry: os.DirEntry[str], name: str, unignored: _Unignored) -> bool:
        """Enter a file or folder in the survey, and return whether it is data or holds some."""
        if entry.name == ".git":
            self.survey.repositories.append(name)
            return True
        if entry.name in TOOL_FILES:
            return False
        try:
            if entry.is_dir(follow_symlinks=False):
                return self._sort_folder(entry.path, name, unignored)
            size = entry.stat(follow_symlinks=False).st_size
        except (FileNotFoundError, NotADirectoryError):  # the user is at work in there
            return False

        is_file = entry.is_symlink() or entry.is_file()
        is_ignored = name == self._config or (unignored is not None and name not in unignored)
        if is_file and is_secret_file(name, entry.path):
            self.survey.secrets.append(name)
        elif is_file and not is_ignored and size <= LARGEST_CODE_FILE and not self._is_input(name):
            self.survey.code[name] = size
            if entry.is_symlink():
                self.survey.code_links.append(name)
            return False
        self.survey.data.append(name)
        return True

    def _sort_folder(self, path: str, name: str, unignored: _Unignored) -> bool:
        """Enter a folder as data, or else sort what is in it. Return whether it is data or holds some."""
        is_ignored = name == self._storage or (unignored is not None and name not in unignored)
        if is_ignored or (self._is_input(name) and not _holds_a_program(path, name, unignored)):
            is_data = True
        elif os.path.lexists(f"{path}/.git"):  # a repository inside the tree has its own rules for ignoring
            is_data = False
            unignored = unignored_names(Path(path), f"{name}/")
        elif is_environment(path) or _is_a_storage_folder(path) or not os.access(path, os.R_OK):
            is_data = True
        else:
            is_data = unignored is None and _has_too_many_entries(path)

        if is_data:
            self.survey.data.append(name)
            return True
        return self.sort_entries(f"{name}/", unignored)

    def _is_input(self, name: str) -> bool:
        """Return whether `task.inputs` makes a name data. A program stays code."""
        return bool(self._inputs) and is_within(name, self._inputs) and not PROGRAM.search(name)


def _holds_a_program(path: str, name: str, unignored: _Unignored) -> bool:
    """Return whether a folder holds a program. Without git only its first entries count, as it may hold millions."""
    if unignored is not None:
        return any(other.startswith(f"{name}/") and PROGRAM.search(other) for other in unignored)
    try:
        with os.scandir(path) as entries:
            return any(PROGRAM.search(entry.name) for entry in islice(entries, MOST_ENTRIES_IN_A_CODE_FOLDER))
    except OSError:  # it is gone, or closed to us
        return False


def _is_a_storage_folder(folder: str) -> bool:
    """Return whether another workspace keeps its searches there."""
    return os.path.lexists(f"{folder}/.code/.gitignore")


def _has_too_many_entries(folder: str) -> bool:
    with os.scandir(folder) as entries:
        beyond_the_limit = islice(entries, MOST_ENTRIES_IN_A_CODE_FOLDER, None)
        return next(beyond_the_limit, None) is not None
