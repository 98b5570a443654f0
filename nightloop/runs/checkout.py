"""Comparing candidates' code, and bringing it back. A file is replaced only if git or the search has a copy of it."""

import json
import os
from collections.abc import Collection
from pathlib import Path

from nightloop.errors import InputError
from nightloop.models.export import export, format_json
from nightloop.models.parse import parse
from nightloop.runs.code import Entry, Files, Store, text_diff
from nightloop.runs.history import History
from nightloop.runs.records import Candidate
from nightloop.runs.tree import git, read_entry
from nightloop.runs.workspace import Workspace


def diff(workspace: Workspace, parent: Candidate, child: Candidate) -> list[str]:
    """Of their settings and parameters, and of any code. Beside a model file, a setting stands as its export."""
    store, pair, lines = workspace.store, (parent, child), list[str]()
    shown = [{"params": one.params} | ({} if parent.code or child.code else {"setting": one.setting}) for one in pair]
    if parent.code and child.code and workspace.config.objective.self_reported:
        lines = list(store.diff(store.files(parent.code), store.files(child.code)))
    elif parent.code or child.code:
        old, new = (store.model_source(one.code) if one.code else export(parse(one.setting)).encode() for one in pair)
        lines = text_diff(old, new, "model.py")
    old, new = (json.dumps(own, indent=2).encode() for own in shown)
    return text_diff(old, new, "")[2:] + lines


def check_out(workspace: Workspace, history: History, candidate: Candidate, out: Path | None) -> list[str]:
    store, everyone = workspace.store, (*history.candidates.values(), *history.submissions)
    kept = {entry.digest for code in {one.code for one in everyone} if code for entry in store.files(code).values()}
    if candidate.code is None:
        files: Files = {f"{candidate.name}.json": Entry(store.put(f"{format_json(candidate.setting)}\n".encode()))}
        kept |= {entry.digest for entry in files.values()}
    else:
        files = store.files(candidate.code)
    if out or not history.objective.self_reported:
        return _restore(store, files, out or workspace.root, (), kept)
    return _restore(store, files, workspace.tree.root, workspace.tree.code(), kept)


def _restore(store: Store, files: Files, root: Path, present: Collection[str], kept: Collection[str]) -> list[str]:
    """Makes the code under `root`, now the `present` names, into `files`. `kept` has the digests of the candidates.

    Returns a line for each file that it wrote, removed, or left because it is unsaved and not in the way.
    """
    committed = _committed(root)

    def saved(name: str) -> bool:
        path = root / name
        return (path.is_symlink() or path.is_file()) and (name in committed or read_entry(path)[1].digest in kept)

    def holds(name: str) -> bool:
        return saved(name) and read_entry(root / name)[1] == files[name]

    extra = sorted(set(present) - files.keys())
    removed = list(filter(saved, extra))
    changed, blocking = [], set[str]()
    for name in sorted(files):
        above = [folder.as_posix() for folder in Path(name).parents[:-1]]
        walls = {folder for folder in above if (root / folder).is_symlink() or (root / folder).is_file()}
        if walls or not holds(name):
            changed.append(name)
            blocking |= walls.difference(removed)
            if not walls and os.path.lexists(root / name) and not saved(name):
                blocking.add(name)
    if blocking:
        raise InputError(
            f"Unsaved work would be overwritten in {', '.join(sorted(blocking)[:10])}, so nothing was changed. "
            "Commit it, move it, or give --out with another folder."
        )
    for name in changed:
        store.get(files[name].digest)  # so that a damaged store leaves the tree as it is
    for name in removed:
        (root / name).unlink()
    for name in changed:
        store.write(files[name], root / name)
    done = {"Wrote": changed, "Removed": removed, "Left the unsaved": sorted(set(extra) - set(removed))}
    return [f"{verb} {name}" for verb, names in done.items() for name in names]


def _committed(root: Path) -> set[str]:
    """The files that are as the last commit has them."""
    tracked = git(root, "ls-tree", "-r", "-z", "--name-only", "HEAD")
    status, prefix = git(root, "status", "--porcelain", "-z", "--no-renames"), git(root, "rev-parse", "--show-prefix")
    listing = git(root, "ls-files", "-v", "-z")
    if tracked is None or status is None or prefix is None or listing is None:
        return set()
    dirty = {line[3:].removeprefix(prefix.removesuffix("\n")) for line in status.split("\0")}
    watched = {line[2:] for line in listing.split("\0") if line[:1] == "H"}  # not assumed unchanged, nor skipped
    return watched.intersection(tracked.split("\0")) - dirty
