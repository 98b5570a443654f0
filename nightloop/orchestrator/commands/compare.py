"""`nightloop compare`: train some arms on the same fresh seeds, in a search of their own."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from nightloop.config.budget import Budget
from nightloop.connectome.about import read_about
from nightloop.errors import InputError, NightloopError
from nightloop.orchestrator.commands.arms import find_arms
from nightloop.orchestrator.commands.guard import refuse_an_agent
from nightloop.orchestrator.engine.plan import Plan, comparison_plan
from nightloop.orchestrator.engine.session import INTERRUPTED, Ending, run_search
from nightloop.orchestrator.engine.status import Display
from nightloop.runs.ledger.comparison import GRAPH, GRAPH_ID, without_graph
from nightloop.runs.views.comparisons import Comparison, Setup, read_comparison, save_setup
from nightloop.runs.views.read import read_search
from nightloop.runs.workspace import Workspace
from nightloop.search.proposers.state_keys import space_key
from nightloop.search.verdicts import equal_tuning
from nightloop.tasks.base import NamedDesign, Report
from nightloop.tasks.opening import settled


@dataclass(frozen=True, kw_only=True)
class CompareRequest:
    """What is to be compared, and how."""

    names: Sequence[str]
    """Anchors, candidates or files, each perhaps with `@GRAPH`. The others are measured against the first."""
    folder: Path
    """Where the paths among them start."""
    seeds: int
    trial_seconds: float | None = None
    """This or `tokens`, if either is given, takes the place of the search's own budget for a trial."""
    tokens: int | None = None
    tuning_trials: int = 0
    """How many trials each arm gets for tuning first."""
    on_test_split: bool = False


@dataclass(frozen=True, kw_only=True)
class Compared:
    """A comparison, and how its last run ended."""

    comparison: Comparison
    ending: Ending

    def raise_if_incomplete(self) -> None:
        if self.ending.failed:
            failures = [entry.failures[-1] for entry in self.comparison.entries if entry.failures]
            raise NightloopError(f"The comparison is not complete. {next(iter(failures), self.ending.reason)}.")


def compare(workspace: Workspace, request: CompareRequest, display: Display) -> Compared:
    """Run the trials that this comparison does not have yet, and give its results."""
    refuse_an_agent("`compare`")
    _check_options(workspace, request)
    arms, workspace = _arms_and_their_workspace(workspace, request, display.phase)
    if len(arms) < 2 and not request.on_test_split:
        raise InputError("Name two or more, as in `nightloop compare llama gpt2`.")

    tuning_trials = 0
    if request.tuning_trials:
        arms, tuning_trials = _tuned(workspace, arms, request.tuning_trials, display)

    split = "test" if request.on_test_split else "validation"
    plan = comparison_plan(workspace, arms, request.seeds, split, display.phase)
    setup = Setup(
        search=workspace.config.name,
        arms=[(name, design.id) for name, design in arms],
        seeds=request.seeds,
        search_seed=workspace.config.search.seed,
        split=split,
        tuning_trials=tuning_trials,
        tuned=list(workspace.config.space) if tuning_trials else [],
        graphs=_labels_of_own_graphs(workspace, arms),
    )
    save_setup(plan.workspace, setup)
    ending = _run(plan, display)
    return Compared(comparison=read_comparison(plan.workspace, setup), ending=ending)


def tuning_plan(workspace: Workspace, arms: Sequence[NamedDesign], trials: int, report: Report) -> Plan:
    """Plan so many trials for each arm, on the validation split. A later plan with more trials carries it on."""
    plan = comparison_plan(workspace, arms, 1, "validation", report)
    config = workspace.config
    # Stored tunings are found by this name, so it must never change.
    conditions = f"{plan.workspace.config.name} {config.search.seed} {space_key(config.space)}"
    name = f"{config.name[:40]}-tuning-{hashlib.sha256(conditions.encode()).hexdigest()[:8]}"
    return replace(
        plan,
        workspace=plan.workspace.changed(name=name, goal="Tune each arm."),
        propose=partial(equal_tuning.next_trial, trials),
    )


def _tuned(
    workspace: Workspace, arms: list[NamedDesign], trials: int, display: Display
) -> tuple[list[NamedDesign], int]:
    """The arms with their best parameters, and how many trials each has had. A small space may need fewer."""
    _require_distinct_after_tuning(workspace, arms)
    plan = tuning_plan(workspace, arms, trials, display.phase)
    ending = _run(plan, display)
    history = read_search(plan.workspace).history
    counts = [min(trials, len(equal_tuning.trials_of_arm(history, design))) for _, design in arms]

    was_cut_short = min(counts) < trials and bool(history.spoiled)
    if ending.failed or was_cut_short:
        causes = [trial.reason for trial in history.trials.values() if trial.reason and not trial.sound]
        raise NightloopError(f"The tuning is not complete: {causes[-1] if causes else ending.reason}.")
    return [NamedDesign(name, equal_tuning.best_of(history, design, trials)) for name, design in arms], max(counts)


def _run(plan: Plan, display: Display) -> Ending:
    ending = run_search(plan, display, trials=None, more_seconds=None)
    if ending.reason == INTERRUPTED:
        raise NightloopError("The comparison was interrupted. The same command carries it on.")
    return ending


def _check_options(workspace: Workspace, request: CompareRequest) -> None:
    if request.trial_seconds and request.tokens:
        raise InputError("Give --trial or --tokens, not both.")
    task = workspace.config.task
    lacks_tokens = request.tokens and not task.traits.counts_tokens
    lacks_test_split = request.on_test_split and not task.traits.has_test_split
    if lacks_tokens or lacks_test_split:
        raise InputError(f"--tokens and --test are for `task.kind: lm`, and this search has `task.kind: {task.kind}`.")
    if request.tuning_trials and all(len(dimension.domain) == 1 for dimension in workspace.config.space.values()):
        raise InputError("--tune has nothing to change. Give a parameter a range under `space` in loop.yaml.")


def _require_distinct_after_tuning(workspace: Workspace, arms: list[NamedDesign]) -> None:
    names: dict[str, str] = {}
    for name, design in arms:
        key = equal_tuning.untuned_part(design, workspace.config.space).id
        if key in names:
            raise InputError(
                f"{names[key]} and {name} differ at most in parameters of `space`, so tuning would make them the same. "
                "Leave out --tune, or one of them."
            )
        names[key] = name


def _arms_and_their_workspace(
    workspace: Workspace, request: CompareRequest, report: Report
) -> tuple[list[NamedDesign], Workspace]:
    """The arms with the recipes that they will run with, and the workspace with the comparison's one budget."""
    budget = _budget_of(request, workspace.config.budget)
    at_that_budget = settled(workspace.changed(budget=budget), report)
    if not workspace.config.budget.is_ladder:
        return find_arms(at_that_budget, request.names, request.folder), at_that_budget

    # A ladder states recipes for its short trials, and scales them for longer ones.
    ladder = settled(workspace, report)
    has_the_ladders_unit = budget.is_timed == ladder.config.budget.is_timed
    rung = budget.final_rung if has_the_ladders_unit else ladder.config.budget.final_rung
    arms = []
    for name, design in find_arms(ladder, request.names, request.folder):
        scaled = ladder.config.params_at(without_graph(design.params), rung)
        arms.append(NamedDesign(name, replace(design, params={**design.params, **scaled})))
    return arms, at_that_budget


def _budget_of(request: CompareRequest, own: Budget) -> Budget:
    """The budget that was asked for, or else the search's final one."""
    if request.trial_seconds or request.tokens:
        return own.only(seconds=request.trial_seconds, tokens=request.tokens)
    return own.only(seconds=own.final or own.trial, tokens=own.final_tokens or own.tokens)


def _labels_of_own_graphs(workspace: Workspace, arms: list[NamedDesign]) -> dict[str, str]:
    files = [design.params[GRAPH] for _, design in arms if GRAPH_ID in design.params]
    return {file: read_about(workspace.root / file).label for file in files}
