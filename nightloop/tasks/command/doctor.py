"""What `nightloop doctor` says about the isolation of a command's trials."""

import tempfile
from pathlib import Path
from typing import TypedDict

from nightloop.config.kinds.command import ProjectSection
from nightloop.runs.code.tree import Tree
from nightloop.runs.workspace import Workspace
from nightloop.tasks.command.file_usage import FileUsage
from nightloop.tasks.command.inventory import take_inventory
from nightloop.tasks.command.isolation.choice import why_no_overlay
from nightloop.tasks.command.isolation.layer import Layer
from nightloop.tasks.command.project import NoIsolationError, check_isolation
from nightloop.tasks.command.shapes import ShapeFinder


class Isolation(TypedDict):
    """How trials would be kept from the user's files."""

    way: str
    """Either `overlay` or `copies`."""
    reason: str | None
    """Why there can be no overlay."""
    refusal: str | None
    """Why copies would not be safe either, so that a search would be refused."""


def isolation_of(workspace: Workspace | None) -> Isolation:
    """Test the isolation of the workspace's command or, if it has none, of an empty project."""
    if workspace and isinstance(workspace.config.task, ProjectSection):
        try:
            reason = check_isolation(workspace, workspace.config.task.command)
        except NoIsolationError as error:
            return Isolation(way="copies", reason=error.why_copies, refusal=str(error))
    else:
        reason = _why_no_overlay_for_an_empty_project()
    return Isolation(way="copies" if reason else "overlay", reason=reason, refusal=None)


def hidden_files(workspace: Workspace) -> list[str]:
    """Return the project's files that trials do not see, as the search has found them to be an earlier run's."""
    section = workspace.config.task
    if not isinstance(section, ProjectSection):
        return []
    tree = workspace.tree
    no_code = Layer(tree.root, files={}, links={})
    finder = ShapeFinder(tree, no_code, exempt=tree.matching(section.inputs + section.protect))
    return sorted(finder.find(FileUsage.read(workspace.file_usage).outputs))


def _why_no_overlay_for_an_empty_project() -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder).resolve()
        tree = Tree(root, storage=root / "runs", home=root)
        return why_no_overlay(tree, take_inventory(tree), words=(), scratch=tree.storage)
