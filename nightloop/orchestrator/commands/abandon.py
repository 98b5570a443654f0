"""Abandoning the present work in a checkout: where its unsaved files are kept, and putting protected files back."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from nightloop.runs.code.store import Entry, Store
from nightloop.runs.workspace import Workspace


class Shelf:
    """A new folder in the search's `abandoned/`, to which files are moved from `root`. It is made when first needed."""

    def __init__(self, workspace: Workspace, root: Path) -> None:
        self.root = root
        self._shelves = workspace.search / "abandoned"
        self._folder: Path | None = None
        self._names: list[str] = []

    def take(self, names: Iterable[str]) -> None:
        """Move here those of the files that exist. A folder comes before what is in it, and takes that along."""
        for name in sorted(names):
            if not os.path.lexists(self.root / name):
                continue
            if self._folder is None:
                self._shelves.mkdir(parents=True, exist_ok=True)
                self._folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=self._shelves))
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(self.root / name, self._folder / name)
            self._names.append(name)

    def describe(self) -> list[str]:
        return [f"Kept the abandoned {name} in {self._folder}" for name in self._names]


def restore_protected_files(store: Store, changed: Mapping[Path, str | None], shelf: Shelf) -> list[str]:
    """Put protected files back as they were sealed, and return a line for each one that was written or could not be.

    `changed` has the digest that each file had, or None if it has been added since.
    """
    root = shelf.root.resolve()
    lines = []
    for path, digest in sorted(changed.items()):
        # An edit goes through a link to its target, but what is added is the link itself.
        real = path.resolve() if digest else path.parent.resolve() / path.name
        has_no_copy = digest is not None and not store.has(digest)
        if has_no_copy or not real.is_relative_to(root):
            lines.append(f"Cannot put the protected {path} back. Restore it from git, or from a copy of your own")
            continue
        name = real.relative_to(root).as_posix()
        shelf.take([name])
        if digest:
            store.write(Entry(digest), real)
            lines.append(f"Wrote {name}")
    return lines
