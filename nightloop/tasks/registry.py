"""From a workspace to the task of its kind."""

from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any

from nightloop.config.fields import BadKeyError, sentence
from nightloop.config.kinds.table import KINDS
from nightloop.runs.workspace import Workspace
from nightloop.search.design import Design
from nightloop.search.walk.moves import Moves
from nightloop.tasks.base import Task


def task_of(workspace: Workspace) -> Task[Any]:
    """Return the workspace's task. Only the code of that one kind is imported."""
    section = workspace.config.task
    task_type = resolve_name(KINDS[section.kind].task)
    return task_type(workspace, section)


def read_moves(workspace: Workspace, starts: Sequence[Design]) -> Moves:
    """Return the random walk's moves. An error in `search.locks` is reported with its line in loop.yaml."""
    try:
        return task_of(workspace).moves(starts)
    except BadKeyError as error:
        raise workspace.file.error(error.key, sentence(error)) from None
