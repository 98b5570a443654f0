"""A command's deadline, `budget.trial`. It may be raised in a running search, unless the program reads it."""

import math
from pathlib import Path

from nightloop.config.budget import Budget
from nightloop.config.kinds.command import CommandSection
from nightloop.config.placeholders import placeholders
from nightloop.runs.ledger.records import Trial
from nightloop.runs.views.read import read_search
from nightloop.runs.workspace import Workspace
from nightloop.tasks.command.isolation.scripts import text_of

BUDGET_VARIABLE = "NIGHTLOOP_BUDGET_S"
_PROSE_SUFFIXES = (".md", ".rst", ".txt")


def is_raised(before: float | None, now: float | None) -> bool:
    """Return whether the deadline has become later. None stands for no deadline."""
    return before is not None and (now is None or now > before)


def timed_out_under_an_earlier_deadline(trial: Trial, budget: Budget) -> bool:
    """Return whether the trial was cut off sooner than it would be now."""
    timed_out = trial.at_fault and (trial.reason or "").startswith("timed out")
    return timed_out and trial.seconds < (budget.trial or math.inf) + budget.grace


def require_a_reader_on_a_ladder(workspace: Workspace, section: CommandSection) -> None:
    """Raise InputError if the trials are to have several budgets, and the program cannot tell them apart."""
    if workspace.config.budget.is_ladder and reader_of_budget(workspace, section) is None:
        raise workspace.file.error(
            ("budget", "final"),
            "nothing reads a trial's budget, so a long trial would do no more than a short one. "
            f'Pass "{{budget}}" in task.run, or read {BUDGET_VARIABLE} in your code, and train for so many seconds.',
        )


def reader_of_budget(workspace: Workspace, section: CommandSection) -> str | None:
    """Return what reads `budget.trial`: `task.run`, or the name of a file in the working tree or in any candidate."""
    for word in [*section.run, *section.env.values()]:
        if "budget" in placeholders(word) or BUDGET_VARIABLE in word:
            return "task.run"
    for name, path in sorted(_program_files(workspace, section)):
        if not name.endswith(_PROSE_SUFFIXES) and BUDGET_VARIABLE in (text_of(path) or ""):
            return name
    return None


def _program_files(workspace: Workspace, section: CommandSection) -> set[tuple[str, Path]]:
    """Return the name and the path of every file that a trial may have run, or may run next."""
    store = workspace.store
    files = {(word, workspace.root / word) for word in section.run}
    files |= set(workspace.tree.code().items())
    candidates = read_search(workspace).history.entered()
    for code in {candidate.code for candidate in candidates if candidate.code}:
        files |= {(name, store.folder / entry.digest) for name, entry in store.files(code).items()}
    return files
