"""The kinds of task. A new kind needs one entry here, and no line anywhere else outside its own files."""

from dataclasses import dataclass
from typing import Any

from nightloop.config.fields import BadKeyError
from nightloop.config.kinds.base import TaskSection
from nightloop.config.kinds.command import CommandSection
from nightloop.config.kinds.lm import LmSection
from nightloop.config.kinds.python import PythonSection
from nightloop.config.objective import Objective
from nightloop.config.traits import TaskTraits


@dataclass(frozen=True, kw_only=True)
class Kind:
    """Where the two halves of a kind of task are."""

    section: type[TaskSection]
    """Reads its part of loop.yaml."""
    task: str
    """Its `Task`, as `module:class`. That is imported only when it is needed, which keeps `status` quick."""


KINDS = {
    "lm": Kind(section=LmSection, task="nightloop.tasks.lm.task:LmTask"),
    "command": Kind(section=CommandSection, task="nightloop.tasks.command.task:CommandTask"),
    "python": Kind(section=PythonSection, task="nightloop.tasks.python.task:PythonTask"),
}


def read_task_section(written: Any) -> TaskSection:
    """Validate what stands under `task`, as the section of the kind that it names."""
    if not isinstance(written, dict):
        return LmSection.model_validate(written)  # for its error, which lists the keys to write
    kind = str(written.get("kind") or "").lower()
    *others, last = KINDS
    choices = f"{', '.join(others)} or {last}"
    if not kind:
        raise BadKeyError(("kind",), f"missing. Write {choices}")
    if kind not in KINDS:
        raise BadKeyError(("kind",), f"{kind[:40]!r} is not allowed. Write {choices}")
    return KINDS[kind].section.model_validate(written)


def recorded_kind(kind: str | None, objective: Objective) -> str:
    """Return the kind of a stored search. Older ledgers name none, and there only a command reported its own score."""
    if kind is not None:
        return kind
    return "command" if objective.self_reported else "lm"


def traits_of(kind: str) -> TaskTraits:
    """Return the traits of the kind with that name."""
    return KINDS[kind].section.traits
