"""A project view that stays open from trial to trial, with the interpreter that has loaded the function in it.

After each trial, what that wrote is taken out again, so that the next finds the view as the import left it.
"""

import shutil
import uuid
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from nightloop.runs.code.protect import Seals
from nightloop.system.files import remove_folder
from nightloop.tasks.command.isolation.layer import Layer
from nightloop.tasks.command.isolation.project_view import ProjectView
from nightloop.tasks.command.leftovers import BYPRODUCT
from nightloop.tasks.python.interpreter import Interpreter

REMOVING_SECONDS = 60


class Contents(NamedTuple):
    """All that decides what a view shows, and so what the function may have loaded from it."""

    layer: Layer
    layer_made_at: int
    """A layer is removed when its code has not run for a while, and is written anew for the next trial."""
    inputs: int
    hidden: frozenset[str]

    @classmethod
    def of(cls, layer: Layer, inputs: int, hidden: Collection[str]) -> "Contents":
        return cls(layer, layer.folder.stat().st_ctime_ns, inputs, frozenset(hidden))


class WarmView:
    """An open view, which keeps its files in `scratch`, and the interpreter that runs in it."""

    def __init__(self, view: ProjectView, scratch: Path, seals: Seals, interpreter: Interpreter) -> None:
        self.view = view
        self.seals = seals
        self.interpreter = interpreter
        self._scratch = scratch
        self._after_import: dict[Path, str] = {}
        self._written_by_import: dict[str, int] = {}

    def note_the_import(self) -> None:
        """Take the view as it is now for the one that every trial begins with."""
        self._after_import = self.view.stamps()
        self._written_by_import = {name: _change_time(path) for name, path in self.view.written().items()}

    def changes(self) -> list[Path]:
        """Return the paths, as the function sees them, at which the view differs from what the import left.

        A log that the import has opened may grow. No trial can get a head start from that.
        """
        before = self._after_import
        changed = {path for path, _ in before.items() ^ self.view.stamps().items()}
        return sorted(path for path in changed if not (path in before and BYPRODUCT.search(path.name)))

    def copy_written(self, folder: Path) -> dict[str, Path]:
        """Copy the files that the last trial wrote into a folder, and return the copies by name."""
        copies = {}
        for number, (name, path) in enumerate(self.view.written().items()):
            if self._written_by_import.get(name) != _change_time(path):
                folder.mkdir(parents=True, exist_ok=True)
                copies[name] = Path(shutil.copy2(path, folder / str(number), follow_symlinks=False))
        return copies

    def undo(self, changes: list[Path]) -> list[Path]:
        """Remove what is at those paths, and return the changes that remain, such as to a file that was there."""
        self.interpreter.ask("remove", paths=[str(path) for path in changes])
        if self.interpreter.reply(REMOVING_SECONDS) != {}:
            return changes
        return self.changes()

    def close(self) -> None:
        self.interpreter.end()
        remove_folder(self._scratch)


def _change_time(path: Path) -> int:
    status = path.lstat()
    return max(status.st_mtime_ns, status.st_ctime_ns)


class WarmViews:
    """The views that one worker keeps open, in a folder of its own. Beyond `most`, the longest idle is closed."""

    def __init__(self, folder: Path, most: int) -> None:
        self.folder = folder
        self._most = most
        self._idle: dict[Contents, WarmView] = {}

    def take(self, contents: Contents) -> WarmView | None:
        """Return the view with those contents, to be given back by `keep`. If there is none, make room for one."""
        warm = self._idle.pop(contents, None)
        if warm and not warm.interpreter.has_ended:
            return warm
        if warm:
            warm.close()
        if len(self._idle) >= self._most:
            self._idle.pop(next(iter(self._idle))).close()
        return None

    def new_scratch(self) -> Path:
        return self.folder / uuid.uuid4().hex[:8]

    def keep(self, contents: Contents, warm: WarmView) -> None:
        self._idle[contents] = warm

    def close(self) -> None:
        while self._idle:
            _, warm = self._idle.popitem()
            warm.close()
