"""`nightloop compare`: train some candidates on the same fresh seeds, in a search of their own."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from nightloop.config.objective import Objective
from nightloop.errors import InputError, NightloopError
from nightloop.orchestrator.commands.guard import refuse_an_agent
from nightloop.orchestrator.engine.plan import comparison_plan
from nightloop.orchestrator.engine.session import INTERRUPTED, run_search
from nightloop.orchestrator.engine.status import Display
from nightloop.runs.ledger.history import History
from nightloop.runs.views.format import seed_warning
from nightloop.runs.views.read import read_search
from nightloop.runs.workspace import Workspace
from nightloop.search.verdicts.comparison import Entry, results
from nightloop.tasks.designs import find_designs
from nightloop.tasks.opening import settled


@dataclass(frozen=True, kw_only=True)
class CompareRequest:
    """What is to be compared, and how."""

    names: Sequence[str]
    """Anchors, candidates or the full paths of files. The first is the one that the others are measured against."""
    seeds: int
    trial_seconds: float | None = None
    """This or `tokens`, if either is given, takes the place of the search's own budget for a trial."""
    tokens: int | None = None
    on_test_split: bool = False


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The results of a comparison."""

    split: str
    objective: Objective
    baselines: dict[str, float]
    wiring: str | None
    entries: list[Entry]
    warnings: list[str]
    is_complete: bool

    def as_json(self) -> dict[str, Any]:
        return {
            "split": self.split,
            "baselines": self.baselines or None,
            "wiring": self.wiring,
            "entries": [asdict(entry) for entry in self.entries],
        }

    def raise_if_incomplete(self) -> None:
        if not self.is_complete:
            failures = next(entry.failures for entry in self.entries if entry.failures)
            raise NightloopError(f"The comparison is not complete. {failures[-1]}.")


def compare(workspace: Workspace, request: CompareRequest, display: Display) -> Comparison:
    """Run the trials that this comparison does not have yet, and give its results."""
    refuse_an_agent("`compare`")
    _check_options(workspace, request)
    workspace = settled(_with_requested_budget(workspace, request), display.phase)
    entries = []
    for name in request.names:
        entries += find_designs(workspace, name)
    if len(entries) < 2 and not request.on_test_split:
        raise InputError("Name two or more, as in `nightloop compare llama gpt2`.")

    split = "test" if request.on_test_split else "validation"
    plan = comparison_plan(workspace, entries, request.seeds, split, display.phase)
    ending = run_search(plan, display, trials=None, more_seconds=None)
    if ending.reason == INTERRUPTED:
        raise NightloopError("The comparison was interrupted. The same command carries it on.")

    finished = read_search(plan.workspace)
    rows = results(finished.history, plan.starts, workspace.config.search.seed, request.seeds)
    return Comparison(
        split=split,
        objective=finished.history.objective,
        baselines=finished.metadata.baselines,
        wiring=finished.metadata.wiring,
        entries=rows,
        warnings=_seed_warnings(finished.history, rows),
        is_complete=not ending.failed,
    )


def _check_options(workspace: Workspace, request: CompareRequest) -> None:
    if request.trial_seconds and request.tokens:
        raise InputError("Give --trial or --tokens, not both.")
    task = workspace.config.task
    lacks_tokens = request.tokens and not task.traits.counts_tokens
    lacks_test_split = request.on_test_split and not task.traits.has_test_split
    if lacks_tokens or lacks_test_split:
        raise InputError(f"--tokens and --test are for `task.kind: lm`, and this search has `task.kind: {task.kind}`.")


def _with_requested_budget(workspace: Workspace, request: CompareRequest) -> Workspace:
    if not request.trial_seconds and not request.tokens:
        return workspace
    budget = workspace.config.budget.model_copy(update={"trial": request.trial_seconds, "tokens": request.tokens})
    return workspace.changed(budget=budget)


def _seed_warnings(history: History, entries: list[Entry]) -> list[str]:
    """Collect the warnings about the entries' seeds, each once."""
    warnings = [seed_warning(history, entry.candidate) for entry in entries if entry.candidate in history.candidates]
    return [warning for warning in dict.fromkeys(warnings) if warning]
