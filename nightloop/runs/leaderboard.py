"""What the reporting commands show, as plain data. Cheap to import: no torch, Ray, MLflow or Optuna."""

from dataclasses import dataclass, replace
from statistics import fmean, stdev
from typing import Any

from nightloop.runs.history import History
from nightloop.runs.ledger import open_ledger
from nightloop.runs.recipe import Params
from nightloop.runs.records import Candidate, State
from nightloop.runs.workspace import Workspace

TRUSTED_SEEDS = 3
"""The leader is rerun until it has this many seeds, and only then can it reach the target."""


@dataclass(frozen=True)
class Row:
    candidate: str
    name: str
    params: Params
    score: float
    interval: tuple[float, float] | None
    seeds: int
    failed_seeds: int
    champion: bool
    parameters: int
    tokens_per_second: float
    proposer: str
    edit: str


def row(history: History, candidate: Candidate, champion: bool) -> Row:
    scores, trials = history.scores(candidate.id), history.trials_of(candidate.id)
    return Row(
        candidate=candidate.id,
        name=candidate.name,
        params=candidate.params,
        score=fmean(scores),
        interval=interval(scores),
        seeds=len(scores),
        failed_seeds=sum(trial.at_fault for trial in trials),
        champion=champion,
        parameters=candidate.parameters,
        tokens_per_second=fmean(trial.tokens_per_second or 0 for trial in trials if trial.state is State.DONE),
        proposer=candidate.proposer,
        edit=candidate.edit,
    )


def leaderboard(history: History, top: int | None = None) -> list[Row]:
    return [row(history, candidate, rank == 0) for rank, candidate in enumerate(history.ranked()[:top])]


def interval(scores: list[float]) -> tuple[float, float] | None:
    """Student's 95% interval for the mean over seeds."""
    if len(scores) < 2:
        return None
    from scipy.special import stdtrit

    reach = float(stdtrit(len(scores) - 1, 0.975)) * stdev(scores) / len(scores) ** 0.5
    return fmean(scores) - reach, fmean(scores) + reach


@dataclass(frozen=True)
class Snapshot:
    history: History
    facts: dict[str, Any]
    running: bool


def snapshot(workspace: Workspace) -> Snapshot:
    """The search as it stands. A trial that a killed engine left running is shown as what it is: queued."""
    running = workspace.engine_running()
    with open_ledger(workspace.ledger) as ledger:
        history, facts = ledger.history(), ledger.facts()
    if not running:
        for trial in [trial for trial in history.trials.values() if trial.state is State.RUNNING]:
            history.put(replace(trial, state=State.QUEUED, started=None))
    return Snapshot(history, facts, running)
