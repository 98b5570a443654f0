"""A copy-on-write project view at the project's own path, on Linux.

From the top, its layers are what the trial writes, the snapshot, a mask that hides the live code, and the working tree.
Each folder that a link leads to, and each mount inside one of these, has an overlay of its own.

The overlays exist only in the command's namespace, where `mounting.py` makes them from a plan. Out here we work out
from the layers what the command sees. A path that is called `seen` is one that the command would use.
"""

import json
import logging
import os
import stat
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nightloop.runs.code.names import TOOL_FILES, folder_of, is_environment, is_within
from nightloop.runs.code.tree import Tree
from nightloop.tasks.command.inventory import end_outside
from nightloop.tasks.command.isolation import mounting
from nightloop.tasks.command.isolation.layer import Layer
from nightloop.tasks.command.isolation.mount_points import folders_to_cover, repositories_outside
from nightloop.tasks.command.isolation.project_view import Launch, ProjectInfo, ProjectViewError
from nightloop.tasks.command.isolation.stamps import FOLDER, stamps_under

MOST_LINKS_IN_A_ROW = 40
"""Linux gives up on a path that leads through more links than this."""
_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Overlay:
    """The overlay on one of the user's folders."""

    folder: Path
    writes: Path
    """The scratch folder that takes what is written there."""
    only: tuple[str, ...]
    """If there are any, just these files of the folder are covered."""

    @property
    def upper(self) -> Path:
        """The topmost layer, which has the files that were written and a whiteout for each that was removed."""
        return self.writes / "upper"

    def upper_path(self, seen: Path) -> Path:
        """Return where a path in the covered folder lies, or would lie, in the topmost layer."""
        return self.upper / seen.relative_to(self.folder)

    def covers(self, seen: Path) -> bool:
        """Return whether it covers a path, which has to be its folder or lie below it."""
        return not self.only or (seen.parent == self.folder and seen.name in self.only)


class OverlayView:
    """The project under overlays. See `ProjectView` for what the public methods do."""

    def __init__(self, tree: Tree, layer: Layer, project_info: ProjectInfo, scratch: Path) -> None:
        self.home = tree.home
        self._tree = tree
        self._layer = layer
        self._scratch = scratch
        self._plan_file = scratch / "plan.json"
        self._failure_file = scratch / "failure"
        self._stage = scratch / "stage"
        self._links = dict(project_info.links)
        """The names that lead out of the tree, with where each ends."""
        self._overlays: dict[Path, Overlay] = {}
        """The overlays, by the folder that each covers."""
        self._masked: set[str] = set()
        """The names that hold the live code."""
        self._resolved_folders: dict[Path, Path | None] = {}
        """A cache, which has to be emptied when the layers change."""

    def open(self, hidden: Collection[str]) -> None:
        survey = self._tree.survey()
        self._masked = set(survey.code_only)
        self._update_links(survey.data)
        self._prepare_overlays(survey.repositories)
        self._make_upper_folder(self._overlays[self._tree.root], self.home)
        for path in self._paths_to_hide(hidden):
            self._hide(path)
        self._resolved_folders.clear()
        self._stage.mkdir()
        self._plan_file.write_text(json.dumps(self._plan()))

    def redirect(self, text: str) -> str:
        return text  # the view is at the project's own path

    def launch(self, words: list[str], environment: dict[str, str]) -> Launch:
        self._resolved_folders.clear()  # the command is about to change them
        python = [sys.executable, "-I", "-S"]
        command = [*python, mounting.__file__, str(self._plan_file), str(self._failure_file), *words]
        return Launch(command=command, environment=environment, folder=self._scratch)

    def close(self) -> None:
        try:
            failure = self._failure_file.read_text(errors="replace")
        except FileNotFoundError:  # the program that mounts never began
            return
        if failure:
            raise ProjectViewError(failure)

    def locate(self, path: Path) -> Path | None:
        folder = self._resolve_folder(path.parent)
        if folder is None:
            return None
        backing = self._backing(folder / path.name)
        if backing is None or not backing.is_symlink():
            return backing
        end = self._resolve(path)
        if end is None:
            return None
        return self._backing(end)

    def shields(self, path: Path) -> bool:
        return self._overlay_of(path.resolve()) is not None

    def stamps(self) -> dict[Path, str]:
        stamps = {}
        for overlay in self._overlays.values():
            for path, stamp in stamps_under(overlay.upper).items():
                seen = overlay.folder / path.relative_to(overlay.upper)
                only_leads_further = stamp == FOLDER and self._backing_below(seen) and not _is_opaque(path)
                if not only_leads_further:
                    stamps[seen] = stamp
        return stamps

    def written(self) -> dict[str, Path]:
        known_names = {target: name for name, target in self._links.items()} | {self._tree.root: ""}
        written = {}
        for overlay in self._overlays.values():
            for path in _files_in_upper(overlay.upper, overlay.folder):
                seen = overlay.folder / path.relative_to(overlay.upper)
                name = _name_in_project(seen, known_names)
                if name is not None and not _is_untouched(path, self._backing_below(seen)):
                    written[name] = path
        return written

    # Setting up

    def _update_links(self, data: Iterable[str]) -> None:
        """Look again at where links lead. What we were told may be a little old, and the candidate's may differ."""
        root = self._tree.root
        ends = {name: root / name for name in data if (root / name).is_symlink()}
        ends |= {name: (root / name).parent / text for name, text in self._layer.links.items()}
        for name, end in ends.items():
            self._links.pop(name, None)
            if target := end_outside(end, root):
                self._links[name] = target

    def _prepare_overlays(self, repositories: Iterable[str]) -> None:
        """Decide which folders get an overlay, and make the folders that take the writes to each."""
        root = self._tree.root
        targets = [*self._links.values(), *repositories_outside(root, repositories), self._tree.origin]
        for index, (folder, only) in enumerate(folders_to_cover(root, targets).items()):
            overlay = Overlay(folder=folder, writes=self._scratch / str(index), only=only)
            self._overlays[folder] = overlay
            (overlay.writes / "work").mkdir(parents=True)
            _make_folder_like(overlay.upper, folder)

    def _paths_to_hide(self, hidden: Collection[str]) -> list[Path]:
        """Return nightloop's own state, the links that lead there or nowhere, and what has the hidden names."""
        state = self._tree.state()
        # A write through a dangling link would make its end, which no overlay covers.
        links = [name for name, target in self._links.items() if target in state or not target.exists()]
        outermost = [name for name in hidden if not is_within(folder_of(name), hidden)]
        return state + [self._tree.root / name for name in links + outermost]

    def _hide(self, path: Path) -> None:
        """Put a whiteout for a path in the topmost layer, if the command would otherwise see something there."""
        parent = self._resolve_folder(path.parent)
        if parent is None or self._backing(parent / path.name) is None:
            return
        if overlay := self._overlay_of(parent):
            whiteout = self._make_upper_folder(overlay, parent) / path.name
            with suppress(FileExistsError):
                mounting.white_out(whiteout)

    def _make_upper_folder(self, overlay: Overlay, seen: Path) -> Path:
        """Make a folder, and those that lead to it, in the topmost layer. Return its path there."""
        upper = overlay.upper_path(seen)
        if not upper.is_dir():
            self._make_upper_folder(overlay, seen.parent)
            _make_folder_like(upper, seen)
        return upper

    def _plan(self) -> mounting.Plan:
        overlays = []
        for overlay in self._overlays.values():
            name = self._tree.name_of(overlay.folder)
            # A cluster's node may have the project too, and that gets the candidate's code as well.
            if overlay.folder == self._tree.origin:
                name = "."
            if name is not None and is_within(name, self._masked):
                continue  # it is a mount with nothing but code in it
            overlays.append(
                mounting.PlannedOverlay(
                    folder=str(overlay.folder), name=name, writes=str(overlay.writes), only=list(overlay.only)
                )
            )
        return mounting.Plan(
            root=str(self._tree.root),
            home=str(self.home),
            layer=str(self._layer.folder),
            stage=str(self._stage),
            masked=sorted(self._masked),
            overlays=overlays,
        )

    # Working out what the command sees

    def _overlay_of(self, seen: Path) -> Overlay | None:
        """Return the innermost overlay that covers a path."""
        for folder in (seen, *seen.parents):
            overlay = self._overlays.get(folder)
            if overlay and overlay.covers(seen):
                return overlay
        return None

    def _resolve_folder(self, folder: Path) -> Path | None:
        if folder not in self._resolved_folders:
            self._resolved_folders[folder] = self._resolve(folder)
        return self._resolved_folders[folder]

    def _resolve(self, path: Path) -> Path | None:
        """Return what `Path.resolve` would give inside the view, or None if nothing is there."""
        seen = Path("/")
        pending_parts = list(reversed(path.parts))
        links_followed = 0
        while pending_parts:
            part = pending_parts.pop()
            step = seen.parent if part == ".." else seen / part
            backing = self._backing(step)
            if backing is None or links_followed > MOST_LINKS_IN_A_ROW:
                return None
            if backing.is_symlink():
                pending_parts += reversed(backing.readlink().parts)
                links_followed += 1
            else:
                seen = step
        return seen

    def _backing(self, seen: Path) -> Path | None:
        """Return the entry behind a path, from the topmost layer that has one. The path's folder must be resolved."""
        if overlay := self._overlay_of(seen):
            upper = overlay.upper_path(seen)
            if os.path.lexists(upper):
                is_whiteout = stat.S_ISCHR(upper.lstat().st_mode)
                return None if is_whiteout else upper
            if any(_is_opaque(parent) for parent in upper.parents if parent.is_relative_to(overlay.upper)):
                return None
        return self._backing_below(seen)

    def _backing_below(self, seen: Path) -> Path | None:
        """Return the entry that is behind a path when the topmost layer is left out."""
        name = self._tree.name_of(seen)
        if name is not None:
            if os.path.lexists(self._layer.folder / name):
                return self._layer.folder / name
            if is_within(name, self._masked):
                return None
        return seen if os.path.lexists(seen) else None


def _name_in_project(seen: Path, known_names: dict[Path, str]) -> str | None:
    """Return the name by which a file is reached from the tree's root, or None if it is reached by no such name."""
    for ancestor in (seen, *seen.parents):
        if ancestor in known_names:
            name = Path(known_names[ancestor], seen.relative_to(ancestor))
            return None if name.is_absolute() else name.as_posix()
    return None


def _make_folder_like(folder: Path, original: Path) -> None:
    folder.mkdir()
    with suppress(FileNotFoundError):  # only the snapshot has it
        mounting.copy_folder_mode(original, folder)


def _is_opaque(folder: Path) -> bool:
    """Return whether the trial removed a folder and made it anew, so that nothing below shows through."""
    try:
        return os.getxattr(folder, "user.overlay.opaque") == b"y"
    except OSError:
        return False


def _files_in_upper(upper: Path, live: Path) -> Iterator[Path]:
    """Yield the files and links under a folder of the topmost layer. `live` is the user's folder that it covers."""
    try:
        for path in list(upper.iterdir()):
            if path.name in TOOL_FILES:
                continue
            if path.is_symlink() or path.is_file():
                yield path
            elif path.is_dir() and not is_environment(str(path)) and not is_environment(str(live / path.name)):
                yield from _files_in_upper(path, live / path.name)
    except PermissionError as error:
        _log.debug("%s could not be listed: %s", upper, error)


def _is_untouched(copy: Path, original: Path | None) -> bool:
    """Return whether a file in the topmost layer is unchanged. Merely opening a file for writing brings it there."""
    if original is None:
        return False
    now = copy.lstat()
    before = original.lstat()
    return now.st_size == before.st_size and now.st_mtime_ns == before.st_mtime_ns
