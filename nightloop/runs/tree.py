"""The user's working tree: which of it is code and which is data, and snapshots of the code. Git is only read."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from nightloop.errors import InputError
from nightloop.runs.code import Code, Entry, Store, digest_of, essence

LARGEST_CODE_FILE = 4 * 2**20
MOST_FILES, MOST_BYTES = 20_000, 2**29
CROWD = 1000
"""A folder with more entries than this is data, unless git says otherwise."""
LITTER = {".git", "__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache", ".hypothesis", ".DS_Store"}
LITTER |= {".nightloop", ".claude", ".codex", ".cursor", ".gemini", ".grok", ".mcp.json"}


def git(folder: Path, *arguments: str) -> str | None:
    """None where there is no git, no repository, or the answer is no."""
    with suppress(FileNotFoundError, subprocess.CalledProcessError):
        command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]  # or status would rewrite the index
        return os.fsdecode(subprocess.check_output(command, stderr=subprocess.DEVNULL))
    return None


def repository_of(folder: Path) -> Path | None:
    """A folder that its repository ignores is no part of it."""
    top = git(folder, "rev-parse", "--show-toplevel")
    if not top or (root := Path(top.removesuffix("\n")).resolve()) == folder:
        return folder if top else None
    return root if git(root, "check-ignore", "--", str(folder)) is None else None


def is_environment(folder: Path) -> bool:
    return folder.name == "node_modules" or any(os.path.lexists(folder / sign) for sign in ("pyvenv.cfg", "conda-meta"))


def entries_of(folder: Path) -> list[Path] | None:
    """None for a crowd, or a folder that we may not read."""
    with suppress(PermissionError), os.scandir(folder) as entries:
        found = [Path(entry) for entry in islice(entries, CROWD + 1)]
        return None if len(found) > CROWD else found
    return None


def read_entry(path: Path) -> tuple[bytes, Entry]:
    if path.is_symlink():
        return (target := os.fsencode(path.readlink())), Entry(digest_of(target), "link")
    content = path.read_bytes()
    return content, Entry(digest_of(content), "program" if path.stat().st_mode & 0o100 else "file")


@dataclass(frozen=True)
class Tree:
    root: Path
    storage: Path
    config: Path
    """loop.yaml is no part of any candidate."""

    def survey(self) -> Iterator[tuple[Path, bool]]:
        """Every file of code with True, and with False the files and whole folders that are data."""
        return self._survey(self.root, _unignored(self.root))

    def code(self) -> dict[str, Path]:
        paths = list(islice((path for path, is_code in self.survey() if is_code), MOST_FILES + 1))
        if len(paths) > MOST_FILES or sum(path.lstat().st_size for path in paths) > MOST_BYTES:
            raise InputError(
                f"{self.root} has more code than a snapshot takes: {MOST_FILES:,} files, {MOST_BYTES // 2**20} MiB. "
                "Have git ignore the data, or name a smaller folder in task.root."
            )
        return {path.relative_to(self.root).as_posix(): path for path in paths}

    def snapshot(self, store: Store, attempt: int) -> Code:
        files, meanings = {}, []
        for name, path in sorted(self.code().items()):
            content, files[name] = read_entry(path)
            store.put(content)
            with suppress(SyntaxError):
                content = essence(content) if name.endswith(".py") else content
            meanings.append((name, digest_of(content), files[name].kind))
        return Code(digest_of(repr((meanings, attempt)).encode())[:12], store.put_table(files), attempt)

    def _survey(self, folder: Path, wanted: set[Path] | None) -> Iterator[tuple[Path, bool]]:
        for path in folder.iterdir():
            if path.name in LITTER or path == self.storage:
                continue
            if path == self.config or (wanted is not None and path not in wanted):
                yield path, False
            elif path.is_symlink() or not path.is_dir():
                yield path, (path.is_symlink() or path.is_file()) and path.lstat().st_size <= LARGEST_CODE_FILE
            elif os.path.lexists(path / ".git"):
                yield from self._survey(path, _unignored(path))
            elif is_environment(path) or (wanted is None and entries_of(path) is None):
                yield path, False
            else:
                yield from self._survey(path, wanted)


class DataTree(Tree):
    """On a cluster's node: what was sent of the data."""

    def survey(self) -> Iterator[tuple[Path, bool]]:
        return ((path, False) for path in self.root.iterdir())


def _unignored(folder: Path) -> set[Path] | None:
    """With the folders that lead to them."""
    listed = git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    if listed is None or repository_of(folder) is None:
        return None
    paths = [folder / name for name in listed.split("\0") if name]
    return {*paths, *(above for parent in {path.parent for path in paths} for above in (parent, *parent.parents))}
