"""What an engine is to do: the candidates that it starts from, and who proposes the rest."""

import hashlib
from dataclasses import dataclass
from functools import partial

from nightloop.errors import InputError
from nightloop.models.anchors import setting_files
from nightloop.models.files import load
from nightloop.orchestrator.task import prepare_task
from nightloop.runs.schema import BadKeyError, sentence
from nightloop.runs.space import starting_params
from nightloop.runs.workspace import Workspace
from nightloop.search import comparison, strategy
from nightloop.search.moves import Design, Moves
from nightloop.search.proposal import Proposer
from nightloop.training.data.prepare import Report


@dataclass(frozen=True)
class Plan:
    workspace: Workspace
    starts: list[tuple[str, Design]]
    moves: Moves
    propose: Proposer = strategy.propose
    split: str = "validation"


def designs_named(workspace: Workspace, entry: str) -> list[tuple[str, Design]]:
    """An anchor, a group of them or a file, with the starting recipe."""
    task, params = workspace.config.task, starting_params(workspace.config.space)
    paths = setting_files(entry, workspace.root)
    return [(path.stem, Design(load(path, vocab_size=task.vocab_size, context=task.context), params)) for path in paths]


def search_plan(workspace: Workspace) -> Plan:
    starts = []
    for index, entry in enumerate(workspace.config.task.start):
        try:
            starts += designs_named(workspace, entry)
        except InputError as error:
            raise workspace.file.error(("task", "start", index), str(error)) from None
    return Plan(workspace, starts, read_moves(workspace, [design for _, design in starts]))


def read_moves(workspace: Workspace, starts: list[Design]) -> Moves:
    try:
        return Moves(workspace.config.search.locks, starts, workspace.config.task.context)
    except BadKeyError as error:
        raise workspace.file.error(error.key, sentence(error)) from None


def comparison_plan(
    workspace: Workspace, entries: list[tuple[str, Design]], seeds: int, split: str, report: Report
) -> Plan:
    """It has a ledger of its own, named after all that its scores depend on: the same command carries it on."""
    config, task = workspace.config, prepare_task(workspace, report)
    ids = sorted({design.id for _, design in entries})
    digest = hashlib.sha256(repr((ids, task.corpus.id, task.protocol, task.budget, split)).encode()).hexdigest()
    budget = config.budget.model_copy(update={"trials": None, "total": None})
    aside = workspace.changed(
        name=f"{config.name[:40]}-compare-{digest[:8]}", goal="Compare.", target=None, budget=budget
    )
    return Plan(aside, entries, read_moves(workspace, []), partial(comparison.next_trial, seeds), split)
