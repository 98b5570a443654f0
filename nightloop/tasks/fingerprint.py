"""The check that a search which is carried on compares like with like.

A run records the fingerprint: all that the scores depend on. Once the search has trials, every run must agree with it.
"""

from typing import Any

from nightloop.config.budget import Budget
from nightloop.errors import InputError
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.metadata import Metadata
from nightloop.runs.workspace import Workspace
from nightloop.tasks.base import Fingerprint, Task
from nightloop.tasks.registry import task_of


def fingerprint_of(task: Task[Any]) -> Fingerprint:
    """Return as much of the fingerprint as is known from loop.yaml alone."""
    budget = task.workspace.config.budget
    return task.fingerprint() | {"budget.tokens": budget.tokens, "budget.trial": budget.trial}


def require_same_task(workspace: Workspace, history: History, metadata: Metadata) -> Fingerprint:
    """Raise InputError if loop.yaml has changed in a way that would change scores.

    Returns the fingerprint that the search is held to, which is empty while it may still change its task.
    """
    has_candidates = history.counts.total() or history.submissions
    if metadata.fingerprint and has_candidates:
        require_same(workspace, {"task.kind": history.kind}, {"task.kind": workspace.config.task.kind})
    task = task_of(workspace)
    if not (metadata.fingerprint and task.is_committed(history)):
        return {}
    present = task.without_harmless_changes(fingerprint_of(task), metadata)
    require_same(workspace, metadata.fingerprint, present)
    return metadata.fingerprint


def has_another_final_budget(budget: Budget, metadata: Metadata) -> bool:
    """Return whether loop.yaml's final budget is not the one that the ledger ranks at. The next run takes it up."""
    has_rungs = budget.is_ladder or metadata.final_budget is not None
    return has_rungs and budget.final_rung not in (None, metadata.final_budget)


def require_same(workspace: Workspace, recorded: Fingerprint, present: Fingerprint) -> None:
    """Raise InputError for the first present value that differs from the record. A key that it lacks was unset."""
    for key, now in present.items():
        before = recorded.get(key)
        if before != now:
            raise incomparable(workspace, key, f"was {_shown(before)}, and is now {_shown(now)}")


def incomparable(workspace: Workspace, key: str, change: str) -> InputError:
    """Return the error for a change that would alter scores. It points at the line of `key` in loop.yaml."""
    return workspace.file.error(
        tuple(key.split(".")),
        f"{change}, so new scores could not be compared with those of {workspace.config.name}. "
        "Put it back, or start a new search with a new `name`.",
    )


def _shown(value: object) -> object:
    return "unset" if value is None else value
