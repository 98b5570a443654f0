"""The code store, which keeps candidates' files under the hashes of their content.

A candidate's code is a model file, or the files of a working tree. Its snapshot is a table of their names and hashes,
which is stored like any other file.
"""

import ast
import difflib
import hashlib
import json
import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from nightloop.errors import NightloopError
from nightloop.runs.secrets import is_secret_file
from nightloop.system.files import move

FORMAT = 1


class Entry(NamedTuple):
    """One file of a snapshot."""

    digest: str
    kind: Literal["file", "program", "link"] = "file"
    """A program is a file that may be executed. A link's content is its target."""


Files = Mapping[str, Entry]
"""The files of a snapshot, by their paths from the root, with forward slashes."""


@dataclass(frozen=True)
class Code:
    """A candidate's code, which stands where other candidates have a setting."""

    id: str
    """It ignores the comments, docstrings and layout of Python files."""
    snapshot: str
    """The digest of the table of its files."""
    attempt: int = 0
    """It is above 0 if the search began anew, because none of that many trials had got a score."""


def digest_of(content: bytes) -> str:
    """Return the name that this content has in the store."""
    return hashlib.sha256(content).hexdigest()


def normalised_source(source: bytes) -> bytes:
    """Return Python source without its comments, docstrings and layout. Raises SyntaxError."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
        if b"__doc__" not in source:  # otherwise a docstring may decide what the program does
            _remove_docstrings(tree)
        return ast.unparse(tree).encode(errors="backslashreplace")
    except (ValueError, RecursionError, MemoryError) as error:
        raise SyntaxError(f"it is not Python text ({error})") from None


def _remove_docstrings(tree: ast.Module) -> None:
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            del node.body[0]


class Store:
    """A folder of files that are named by their digests. Nothing in it is ever changed."""

    def __init__(self, folder: Path, normalised: Path | None = None) -> None:
        self.folder = folder
        self.normalised = normalised
        """The cache of `normalised_digests`, if there is to be one."""

    def put(self, content: bytes) -> str:
        """Store some content, and return its digest."""
        digest = digest_of(content)
        path = self.folder / digest
        if not path.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())  # the ledger is about to refer to it
            move(Path(file.name), path)
        return digest

    def has(self, digest: str) -> bool:
        return (self.folder / digest).exists()

    def get(self, digest: str) -> bytes:
        """Return the content that has this digest, after checking that it still does."""
        path = f"{self.folder}/{digest}"
        with suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:  # noqa: PTH123 (for speed)
            content = file.read()
            if digest_of(content) == digest:
                return content
        raise NightloopError(f"{self.folder / digest} is missing or damaged. Restore that folder from a copy.")

    def put_table(self, rows: Mapping[str, Any]) -> str:
        """Store a table that has a row for each file's name, and return its digest."""
        return self.put(json.dumps({"format": FORMAT, "files": rows}, sort_keys=True).encode())

    def table(self, digest: str) -> dict[str, Any]:
        """Return the rows of a stored table, by name."""
        stored = json.loads(self.get(digest))
        if stored["format"] > FORMAT:
            raise NightloopError(f"{self.folder} was written by a newer nightloop. Upgrade to open it.")
        return stored["files"]

    def files(self, code: Code) -> Files:
        """Return the files of a snapshot.

        Any secret that an earlier release took in is left out. A trial finds that in the working tree.
        """
        files = {}
        for name, row in self.table(code.snapshot).items():
            entry = Entry(*row)
            if not is_secret_file(name, f"{self.folder}/{entry.digest}"):
                files[name] = entry
        return files

    def model_source(self, code: Code) -> bytes:
        """Return the content of a model file, whose snapshot has that file alone."""
        [row] = self.table(code.snapshot).values()
        return self.get(Entry(*row).digest)

    def write(self, entry: Entry, path: Path) -> None:
        """Write a stored file out, in place of whatever file or link is at the path."""
        self.get(entry.digest)  # so that a damaged store is noticed before anything is removed
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        self.create(entry, str(path))

    def create(self, entry: Entry, path: str) -> None:
        """Write a stored file out, at a path where there is nothing yet."""
        content = self.get(entry.digest)
        if entry.kind == "link":
            Path(path).symlink_to(os.fsdecode(content))
            return
        mode = 0o777 if entry.kind == "program" else 0o666
        with open(path, "xb", opener=partial(os.open, mode=mode)) as file:
            file.write(content)

    def diff(self, old: Files, new: Files) -> Iterator[str]:
        """Yield the lines of a unified diff between two snapshots."""
        for name in sorted(old.keys() | new.keys()):
            if old.get(name) != new.get(name):
                lines = text_diff(self._content_in(old, name), self._content_in(new, name), name)
                yield from lines or [f"@@ {name} differs @@"]

    def _content_in(self, files: Files, name: str) -> bytes:
        return self.get(files[name].digest) if name in files else b""


def text_diff(before: bytes, after: bytes, name: str) -> list[str]:
    """Return the lines of a unified diff between two versions of a file. A binary file gets none."""
    if b"\0" in before or b"\0" in after:
        return []
    old_lines = before.decode("utf-8-sig", "replace").splitlines()
    new_lines = after.decode("utf-8-sig", "replace").splitlines()
    return list(difflib.unified_diff(old_lines, new_lines, f"a/{name}", f"b/{name}", lineterm="", n=2))
