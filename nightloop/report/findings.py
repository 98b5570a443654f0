"""What a search has found out, beyond its ranking."""

import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import optuna

from nightloop.config.space import Space
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Candidate, Verdict
from nightloop.runs.views.leaderboard import row_of
from nightloop.search.proposers.tpe import observations
from nightloop.search.walk.moves import Moves
from nightloop.search.walk.parentage import describe_changes, note_of

TRACED_CANDIDATES = 2000
"""Only the edits of so many of the latest candidates, and of the champion's lineage, are traced to lock groups."""
NO_GROUP = "no group"
FEWEST_RECIPES = 12
"""With fewer, no parameter is given an importance."""
BEST_SHARE = 0.25
"""The share of the recipes that count as the best, for a parameter's importance."""


@dataclass(frozen=True, kw_only=True)
class Reign:
    """The trials over which one candidate was champion, and its score."""

    verdict: Verdict
    """The one that made it champion."""
    champion: Candidate
    predecessor: Candidate
    """The champion before it, or else the start candidate that it comes from."""
    first_trial: int
    """From this trial on it was champion on the present hardware and inputs."""
    last_trial: int
    score: float
    interval: tuple[float, float] | None
    edits: str
    """How it differs from its predecessor."""


def reigns(history: History) -> list[Reign]:
    """List the final budget's champions in order. One without a score on the present conditions is left out."""
    crownings = [
        verdict
        for verdict in history.verdicts
        if verdict.ruling.crowns and history.is_final(verdict.budget) and verdict.challenger not in history.fouls
    ]
    last_trials = [*(verdict.trials for verdict in crownings[1:]), len(history.trials)]
    first_comparable = next((trial.id for trial in history.trials.values() if history.is_comparable(trial)), 0)
    found: list[Reign] = []
    inherited: set[str] = set()
    for verdict, last_trial in zip(crownings, last_trials, strict=False):
        champion = history.candidates[verdict.challenger]
        lineage = history.lineage(champion)
        row = row_of(history, champion)
        if row and history.scores(champion.id):
            predecessor = found[-1].champion if found else lineage[0]
            reign = Reign(
                verdict=verdict,
                champion=champion,
                predecessor=predecessor,
                first_trial=max(verdict.trials, first_comparable),
                last_trial=last_trial,
                score=row.score,
                interval=row.interval,
                edits=_new_edits(history, lineage, inherited, predecessor),
            )
            found.append(reign)
        inherited = {step.id for step in lineage}
    return found


def _new_edits(history: History, lineage: list[Candidate], inherited: set[str], predecessor: Candidate) -> str:
    """Give the notes of the new submissions in the lineage, and then all that differs from the last champion."""
    if predecessor is lineage[-1]:
        return ""
    notes = [note_of(history, step) for step in lineage if step.id not in inherited]
    changes = describe_changes(history, predecessor, lineage[-1])
    return "; ".join(edit for edit in (*notes, changes) if edit)


@dataclass
class Contribution:
    """What the candidates of one proposer, or of one lock group, came to."""

    name: str
    candidates: int = 0
    ahead: int = 0
    """How many have a better mean than their parent so far."""
    failed: int = 0
    steps: int = 0
    """How many are steps of the champion's lineage."""
    gain: float = 0.0
    """The gain over those steps. That of a step which several groups share is split evenly."""


def by_proposer(history: History) -> list[Contribution]:
    return _contributions(history, history.candidates.values(), lambda candidate: [candidate.proposer])


def by_lock_group(history: History, moves: Moves) -> list[Contribution]:
    """Credit each of the walk's edits to the lock groups whose fields it changed."""

    def groups_of(candidate: Candidate) -> list[str]:
        parent = history.candidates[candidate.parent or ""]
        changed = moves.changed(moves.design(parent), moves.design(candidate))
        touched = [name for name, group in moves.groups.items() if changed & {*group.members, *group.weak}]
        return touched or [NO_GROUP]

    traced = [*history.best_and_latest(0, TRACED_CANDIDATES), *_champions_lineage(history)]
    walked = {candidate.id: candidate for candidate in traced if candidate.proposer == "mcmc"}
    return _contributions(history, walked.values(), groups_of)


def _contributions(
    history: History, candidates: Iterable[Candidate], credited_to: Callable[[Candidate], list[str]]
) -> list[Contribution]:
    """Tally the candidates under the names that each is credited to. The largest gain comes first."""
    winning_steps = {step.id for step in _champions_lineage(history)[1:]}
    tallies: dict[str, Contribution] = {}
    for candidate in candidates:
        gain = _gain_over_parent(history, candidate)
        has_failed = any(trial.at_fault for trial in history.trials_of(candidate.id))
        names = credited_to(candidate)
        for name in names:
            tally = tallies.setdefault(name, Contribution(name))
            tally.candidates += 1
            if gain > 0:
                tally.ahead += 1
            if has_failed:
                tally.failed += 1
            if candidate.id in winning_steps:
                tally.steps += 1
                tally.gain += gain / len(names)
    return sorted(tallies.values(), key=lambda tally: (-tally.gain, -tally.candidates))


def _champions_lineage(history: History) -> list[Candidate]:
    champion = history.champion()
    if champion:
        return history.lineage(champion)
    return []


def shortest_rung(history: History) -> float | None:
    """The budget at which edits and parameters are weighed. On a ladder most candidates have only the shortest."""
    return min(history.rungs, default=None)


def _gain_over_parent(history: History, candidate: Candidate) -> float:
    """Return by how much its mean is better than its parent's, or 0 unless both have one."""
    on_one_rung = history.at(shortest_rung(history))
    loss = on_one_rung.loss(candidate.id)
    parents_loss = on_one_rung.loss(candidate.parent or "")
    if loss is None or parents_loss is None:
        return 0.0
    return parents_loss - loss


def importance(history: History, space: Space) -> dict[str, float]:
    """Give each parameter's importance by Optuna's PED-ANOVA: how much the best recipes differ in it from all.

    The shares add up to 1. A parameter that never varied is left out.
    """
    recipes = observations(history.at(shortest_rung(history)), space)
    scored = [recipe for recipe in recipes if recipe.value is not None and math.isfinite(recipe.value)]
    if len(scored) < FEWEST_RECIPES or not _varies(recipe.value for recipe in scored):
        return {}
    study = optuna.create_study(direction="minimize")
    study.add_trials(scored)
    with warnings.catch_warnings(action="ignore"):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=BEST_SHARE)
        shares = optuna.importance.get_param_importances(study, evaluator=evaluator)
    varied = [name for name in shares if _varies(recipe.params.get(name) for recipe in scored)]
    return {name: float(shares[name]) for name in varied}


def _varies(values: Iterable[object]) -> bool:
    return len(set(values)) > 1
