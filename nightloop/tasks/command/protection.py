"""The files in `task.protect`. A search seals them by their hashes, and no candidate may change them."""

import os
from pathlib import Path

from nightloop.config.kinds.command import CommandSection
from nightloop.runs.code.protect import Seal, Seals, describe_change, files_under, seal
from nightloop.runs.workspace import Workspace


def require_protected_files(workspace: Workspace, section: CommandSection) -> None:
    """Raise InputError for a pattern that matches no file, as it would protect nothing."""
    for index, pattern in enumerate(section.protect):
        if not any(files_under(workspace.tree.home, pattern, workspace.storage)):
            raise workspace.file.error(("task", "protect", index), f"no file matches {pattern}. Check the path.")


def seal_protected_files(workspace: Workspace, section: CommandSection) -> str:
    """Store the table of their hashes as they are now, and return its id."""
    return workspace.store.put_table(_present_seals(workspace, section, known={}))


def breach_since(workspace: Workspace, section: CommandSection, table: str) -> str | None:
    """Return how the protected files differ from those in the stored table, if they do."""
    sealed = {name: Seal(*row) for name, row in workspace.store.table(table).items()}
    return describe_change(sealed, _present_seals(workspace, section, known=sealed))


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
