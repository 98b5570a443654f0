"""What an engine is to do: the candidates that it starts from, and who proposes the rest."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from nightloop.runs.workspace import Workspace
from nightloop.search import strategy
from nightloop.search.design import Design
from nightloop.search.proposal import Proposer
from nightloop.search.verdicts import comparison
from nightloop.search.walk.moves import Moves
from nightloop.tasks.base import Report
from nightloop.tasks.registry import read_moves, task_of


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The set-up of one engine: a search, a comparison, or only the verdicts on what was submitted."""

    workspace: Workspace
    starts: list[tuple[str, Design]]
    """The first candidates, with their names."""
    moves: Moves
    propose: Proposer = strategy.propose
    split: str = "validation"
    exhausted_reason: str = "the proposers have nothing new to try"
    """The reason for stopping that is given when `propose` has nothing more."""

    @property
    def searches_parameters(self) -> bool:
        return self.propose is strategy.propose


def search_plan(workspace: Workspace) -> Plan:
    """Plan the search that loop.yaml describes."""
    starts = task_of(workspace).start_designs()
    moves = read_moves(workspace, [start.design for start in starts])
    return Plan(workspace=workspace, starts=list(starts), moves=moves)


def submissions_plan(workspace: Workspace) -> Plan:
    """Plan only the trials that the waiting submissions need for their verdicts, whatever the search's limits."""
    plan = search_plan(_without_limits(workspace))
    return replace(plan, propose=strategy.for_submissions, exhausted_reason="every submission has its verdict")


def comparison_plan(
    workspace: Workspace, entries: Sequence[tuple[str, Design]], seeds: int, split: str, report: Report
) -> Plan:
    """Plan to run each entry on the same seeds. It has a ledger of its own, so the same command carries it on."""
    name = _comparison_name(workspace, (design for _, design in entries), split, report)
    unconstrained = workspace.config.task.model_copy(update={"constraints": {}})
    return Plan(
        workspace=_without_limits(workspace).changed(name=name, goal="Compare.", task=unconstrained),
        starts=list(entries),
        moves=read_moves(workspace, []),
        propose=partial(comparison.next_trial, seeds),
        split=split,
    )


def _comparison_name(workspace: Workspace, designs: Iterable[Design], split: str, report: Report) -> str:
    """Name a comparison after all that its scores depend on. Stored ones are found by it, so it must never change."""
    ids = ", ".join(f"'{design_id}'" for design_id in sorted({design.id for design in designs}))
    conditions = task_of(workspace).comparison_key(split, report)
    digest = hashlib.sha256(f"([{ids}], {conditions})".encode()).hexdigest()
    return f"{workspace.config.name[:40]}-compare-{digest[:8]}"


def _without_limits(workspace: Workspace) -> Workspace:
    budget = workspace.config.budget.model_copy(update={"trials": None, "total": None})
    return workspace.changed(target=None, budget=budget)
