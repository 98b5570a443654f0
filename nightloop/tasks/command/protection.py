"""The files in `task.protect`. A search seals them by their hashes, and no candidate may change them."""

import os
from itertools import islice
from pathlib import Path

from nightloop.config.kinds.command import CommandSection
from nightloop.runs.code.protect import Seal, Seals, changed_names, describe_change, digest_in, files_under, seal
from nightloop.runs.code.survey import LARGEST_CODE_FILE
from nightloop.runs.secrets import is_secret_file
from nightloop.runs.workspace import Workspace

MOST_COPIED_FILES = 500
MOST_COPIED_BYTES = 64 * 2**20


def require_protected_files(workspace: Workspace, section: CommandSection) -> None:
    """Raise InputError for a pattern that matches no file, as it would protect nothing."""
    for index, pattern in enumerate(section.protect):
        if not any(files_under(workspace.tree.home, pattern, workspace.storage)):
            raise workspace.file.error(("task", "protect", index), f"no file matches {pattern}. Check the path.")


def seal_protected_files(workspace: Workspace, section: CommandSection) -> str:
    """Store the table of their hashes as they are now, and return its id."""
    seals = _present_seals(workspace, section, known={})
    _keep_copies(workspace, seals)
    return workspace.store.put_table(seals)


def breach_since(workspace: Workspace, section: CommandSection, table: str) -> str | None:
    """Return how the protected files differ from those in the stored table, if they do."""
    sealed = _stored_seals(workspace, table)
    return describe_change(sealed, _present_seals(workspace, section, known=sealed))


def changes_since(workspace: Workspace, section: CommandSection, table: str) -> dict[Path, str | None]:
    """Return the protected files that differ from those in the stored table, each with its digest there."""
    sealed = _stored_seals(workspace, table)
    changed = changed_names(sealed, _present_seals(workspace, section, known=sealed))
    home = workspace.tree.home
    return {home / name: digest_in(sealed, name) for name in changed}


def _stored_seals(workspace: Workspace, table: str) -> dict[str, Seal]:
    return {name: Seal(*row) for name, row in workspace.store.table(table).items()}


def _keep_copies(workspace: Workspace, seals: Seals) -> None:
    """Store the small ones, so that `checkout` can put them back. No secret is stored."""
    home = workspace.tree.home
    room = MOST_COPIED_BYTES
    for name in islice(sorted(seals), MOST_COPIED_FILES):
        path = (home / name).resolve()
        size = path.stat().st_size
        is_secret = is_secret_file(name, str(path)) or is_secret_file(path.as_posix(), str(path))
        if size <= min(room, LARGEST_CODE_FILE) and not is_secret:
            workspace.store.put(path.read_bytes())
            room -= size


def _present_seals(workspace: Workspace, section: CommandSection, known: Seals) -> dict[str, Seal]:
    tree = workspace.tree
    paths = {}
    for pattern in section.protect:
        for name in files_under(tree.home, pattern, workspace.storage):
            path = Path(os.path.normpath(tree.home / name))
            # A name that leaves the tree would mean nothing from a trial's folder, so it is made a full path.
            key = name if path.is_relative_to(tree.root) else str(path)
            paths[key] = path
    return seal(paths, known)
