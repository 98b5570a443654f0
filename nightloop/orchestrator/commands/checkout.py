"""`nightloop checkout`: bring a candidate's code back. A file is replaced only if git or the search has a copy."""

import filecmp
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from nightloop.errors import InputError
from nightloop.models.formatting import format_json
from nightloop.orchestrator.commands.abandon import Shelf, restore_protected_files
from nightloop.orchestrator.commands.guard import started_by_the_agent
from nightloop.orchestrator.commands.show import outputs_of
from nightloop.runs.code.git import git
from nightloop.runs.code.names import parents_of
from nightloop.runs.code.store import Entry, Files, Store
from nightloop.runs.code.survey import LARGEST_CODE_FILE
from nightloop.runs.code.tree import read_entry
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.metadata import Metadata
from nightloop.runs.ledger.records import Candidate
from nightloop.runs.views.read import read_search
from nightloop.runs.workspace import Workspace
from nightloop.system.files import clone
from nightloop.tasks.registry import task_of

CONFLICTS_NAMED = 10


@dataclass(frozen=True, kw_only=True)
class Checkout:
    """What a checkout did."""

    candidate: Candidate
    changes: list[str]
    """A line for each file that it wrote, removed, or left because it is unsaved."""
    lost_outputs: list[str]
    """The outputs that it could not bring, since they had been removed to save disk."""


def check_out(
    workspace: Workspace, name: str, out: Path | None = None, with_outputs: bool = False, abandon: bool = False
) -> Checkout:
    """Write a candidate's code or setting in the folder `out`, or else where it came from.

    Only in a project's own working tree is code removed that the candidate does not have. To `abandon` the present work
    is to shelve what is unsaved, and to put the protected files back. The loop's agent always does so.
    """
    search = read_search(workspace)
    history = search.history
    candidate = history.find(name)
    outputs: dict[str, Path] = {}
    lost_outputs: list[str] = []
    if with_outputs:
        written = outputs_of(workspace, history, candidate)
        if written is None or written.is_empty:
            raise InputError(f"No trial of {candidate.name} has both scored and written a file. Leave --outputs out.")
        outputs = {file: Path(written.folder, file) for file in written.files}
        lost_outputs = written.removed

    store = workspace.store
    files = _files_of(store, candidate)
    stored = _stored_digests(store, history) | {entry.digest for entry in files.values()}
    is_working_tree = out is None and history.traits.snapshots_project
    root = workspace.tree.root if is_working_tree else out or workspace.root
    present_code = workspace.tree.code() if is_working_tree else {}
    is_rejected = is_working_tree and _is_as_rejected(store, search.metadata, present_code)
    shelf = None
    if abandon or is_rejected or (started_by_the_agent() and out is None):
        shelf = Shelf(workspace, root)

    changes = _Destination(root, stored, shelf).restore(store, files, outputs, present_code)
    if shelf and is_working_tree:
        changes += restore_protected_files(store, task_of(workspace).changed_protected_files(search.metadata), shelf)
    if shelf:
        changes += shelf.describe()
    return Checkout(candidate=candidate, changes=changes, lost_outputs=lost_outputs)


def _is_as_rejected(store: Store, metadata: Metadata, present_code: Mapping[str, Path]) -> bool:
    """Return whether the working tree's code is just that of the submission that was rejected last."""
    rejection = metadata.last_rejection
    if rejection is None or rejection.snapshot is None:
        return False
    rejected = {name: Entry(*row) for name, row in store.table(rejection.snapshot).items()}
    present = {name: read_entry(path)[1] for name, path in present_code.items()}
    return present == rejected


def _files_of(store: Store, candidate: Candidate) -> Files:
    """List a candidate's files. A setting becomes one file of JSON."""
    if candidate.code:
        return store.files(candidate.code)
    text = f"{format_json(candidate.setting)}\n"
    return {f"{candidate.name}.json": Entry(store.put(text.encode()))}


def _stored_digests(store: Store, history: History) -> set[str]:
    """Collect the digests of all the files that a checkout of some candidate could bring back."""
    digests: set[str] = set()
    for code in {candidate.code for candidate in history.entered()}:
        if code:
            digests.update(entry.digest for entry in store.files(code).values())
    return digests


class _Destination:
    """The folder that a candidate is brought to. A file in it is *saved* if git or the search has a copy of it."""

    def __init__(self, root: Path, stored_digests: Collection[str], shelf: Shelf | None) -> None:
        self._shelf = shelf
        self._root = root
        self._stored_digests = stored_digests
        self._committed = _committed_files(root)

    def restore(
        self, store: Store, files: Files, outputs: Mapping[str, Path], present_code: Collection[str]
    ) -> list[str]:
        """Replace the folder's code by `files`, and copy the outputs in. Return a line for each file concerned.

        Unsaved files go to the shelf. Without a shelf they are left, and if one is in the way, nothing is changed.
        """
        surplus = sorted(set(present_code) - files.keys() - outputs.keys())
        to_remove = [name for name in surplus if self._is_saved(name)]
        to_write = [name for name in sorted(files.keys() - outputs.keys()) if not self._has_entry(name, files[name])]
        to_copy = [name for name in sorted(outputs) if not self._has_copy(name, outputs[name])]
        conflicts = self._conflicts_with_code(to_write, to_remove) | self._conflicts_with_outputs(to_copy)
        if conflicts and self._shelf is None:
            named = ", ".join(sorted(conflicts)[:CONFLICTS_NAMED])
            raise InputError(
                f"Unsaved work would be overwritten in {named}, so nothing was changed. "
                "Commit it, give --abandon to have it moved aside, or give --out with another folder."
            )

        for name in to_write:
            store.get(files[name].digest)  # a damaged store raises here, while the folder is still as it was
        for name in to_remove:
            (self._root / name).unlink()
        left = sorted(set(surplus) - set(to_remove))
        if self._shelf:
            self._shelf.take([*conflicts, *left])
            left = []
        for name in to_write:
            store.write(files[name], self._root / name)
        for name in to_copy:
            _copy(outputs[name], self._root / name)

        changes = [f"Wrote {name}" for name in to_write + to_copy]
        changes += [f"Removed {name}" for name in to_remove]
        changes += [f"Left the unsaved {name}" for name in left]
        return changes

    def _conflicts_with_code(self, to_write: list[str], to_remove: list[str]) -> set[str]:
        conflicts: set[str] = set()
        for name in to_write:
            obstacles = self._obstacles_to(name)
            if obstacles:
                conflicts.update(obstacle for obstacle in obstacles if obstacle not in to_remove)
            elif self._is_unsaved(name):
                conflicts.add(name)
        return conflicts

    def _conflicts_with_outputs(self, to_copy: list[str]) -> set[str]:
        conflicts = {name for name in to_copy if self._is_unsaved(name)}
        for name in to_copy:
            # An output may go through a link to a folder, as it would in a run by hand.
            conflicts.update(obstacle for obstacle in self._obstacles_to(name) if not (self._root / obstacle).is_dir())
        return conflicts

    def _obstacles_to(self, name: str) -> list[str]:
        """List the files and links that stand where this name needs folders."""
        paths = {parent: self._root / parent for parent in parents_of(name)}
        return [parent for parent, path in paths.items() if path.is_symlink() or path.is_file()]

    def _entry(self, name: str) -> Entry | None:
        """Describe a file as the store would. What could be no candidate's file gives None."""
        path = self._root / name
        could_be_code = path.is_symlink() or (path.is_file() and path.stat().st_size <= LARGEST_CODE_FILE)
        if not could_be_code:
            return None
        _, entry = read_entry(path)
        return entry

    def _is_saved(self, name: str) -> bool:
        entry = self._entry(name)
        return entry is not None and (name in self._committed or entry.digest in self._stored_digests)

    def _is_unsaved(self, name: str) -> bool:
        return os.path.lexists(self._root / name) and not self._is_saved(name)

    def _has_entry(self, name: str, entry: Entry) -> bool:
        return not self._obstacles_to(name) and self._entry(name) == entry

    def _has_copy(self, name: str, source: Path) -> bool:
        path = self._root / name
        if source.is_symlink():
            return path.is_symlink() and path.readlink() == source.readlink()
        return path.is_file() and filecmp.cmp(path, source, shallow=False)


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)  # so that nothing is written through a link
    if source.is_symlink():
        target.symlink_to(source.readlink())
    else:
        clone(source, target)


def _committed_files(root: Path) -> set[str]:
    """List the files that are as the last commit has them. Outside a git repository there are none."""
    in_commit = git(root, "ls-tree", "-r", "-z", "--name-only", "HEAD")
    status = git(root, "status", "--porcelain", "-z", "--no-renames")
    prefix = git(root, "rev-parse", "--show-prefix")
    index = git(root, "ls-files", "-v", "-z")
    if in_commit is None or status is None or prefix is None or index is None:
        return set()
    # A line of the status is `XY path`, and unlike the other listings it has the path from the repository's top.
    prefix = prefix.removesuffix("\n")
    changed = {line[len("XY ") :].removeprefix(prefix) for line in status.split("\0")}
    # Any tag but H marks a file that git assumes unchanged or skips, so the status would not show its edits.
    watched = {line.removeprefix("H ") for line in index.split("\0") if line.startswith("H ")}
    return watched.intersection(in_commit.split("\0")) - changed
