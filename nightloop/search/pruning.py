"""`search.prune`: which curves are hopeless.

It is asynchronous successive halving (Li et al., 2020). At *checkpoints* that double, a trial goes on only if its best
value so far is among the best third of those that got as far. We add one exception: a trial goes on while it is level
with where the leader was, so a leader that started slowly makes room for others that do.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean, linear_regression
from typing import NamedTuple

from nightloop.config.objective import Objective
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Point, Role, Trial

ONE_IN = 3
"""One trial in so many passes a checkpoint."""
FIRST_SHARE = 0.04
LAST_SHARE = 2 / 3
"""The checkpoints lie between these shares of the leader's curve."""
NEARLY_DONE_SHARE = 0.9
FEWEST_STEPS = 2
"""The first value often comes before any training, so it decides nothing."""
PEERS = 128
"""So many of the latest trials set the bars."""
FITTED_TRIALS = 8
"""The forecast is fitted to so many of the best trials. Among these, an early lead counts for less than among all."""
SLOPE_POWER = 0.4
USUAL_WEIGHT = 3
"""A lead usually keeps the share of the curve that has passed, to this power. That counts as much as so many trials."""
MARGIN = 0.0
"""A trial goes on if its forecast is within so many standard errors of the leader's score."""
_ROLES = frozenset(Role)

CurveOf = Callable[[Trial], Sequence[Point]]


class _Standing(NamedTuple):
    """An earlier trial's best loss by a checkpoint, and its last, which is infinite if it was pruned."""

    so_far: float
    final: float


@dataclass(frozen=True, kw_only=True)
class Line:
    """A straight line that rises."""

    slope: float
    intercept: float

    def __call__(self, x: float) -> float:
        return self.intercept + self.slope * x

    def inverse(self, y: float) -> float:
        return (y - self.intercept) / self.slope


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A point at which a trial is judged. Its figures are losses, so lower is better."""

    steps: int
    """How many values the trial has reported by then."""
    bar: float
    """A trial whose best so far is above this is hopeless."""
    forecast: Line
    """Gives the final loss that follows from the best so far."""


@dataclass(frozen=True, kw_only=True)
class Pruning:
    """The checkpoints of one trial. They travel with its job, so its worker needs nobody to stop it."""

    source: str
    """The place of the curve that they apply to."""
    checkpoints: tuple[Checkpoint, ...]
    objective: Objective
    last_steps: int
    """A trial that has got further than this is left to finish."""

    def estimate_if_hopeless(self, curve: Sequence[Point], steps: int) -> float | None:
        """The score that a trial is heading for, if it fails the last checkpoint that it has reached.

        `steps` counts values that were not finite too. If all were such, the estimate is infinite.
        """
        reached = [checkpoint for checkpoint in self.checkpoints if checkpoint.steps <= steps]
        if not reached or steps > self.last_steps:
            return None
        checkpoint = reached[-1]
        loss = best_loss(curve, checkpoint.steps, self.objective)
        if loss <= checkpoint.bar:
            return None
        return self.objective.loss(checkpoint.forecast(loss))


def pruning_for(history: History, trial: Trial, curve_of: CurveOf) -> Pruning | None:
    """The checkpoints of a trial that is about to run, or None if it has to run to its end.

    Only a proposer's new candidate is ever pruned, and only by the curves of the same code.
    """
    if trial.proposer in _ROLES or len(history.trials_of(trial.candidate)) > 1:
        return None
    code = history.candidates[trial.candidate].setting_id
    leader = _leading_trial(history, code)
    if leader is None or not can_guide_pruning(leader, curve_of(leader)):
        return None

    objective = history.objective
    length = length_of(curve_of(leader))
    peers = [peer for peer in islice(_peers(history, code, leader.curve_source), PEERS) if peer is not leader]
    checkpoints = []
    for steps in _checkpoint_steps(length):
        reached = [peer for peer in (leader, *peers) if length_of(curve_of(peer)) >= steps]
        standings = [_Standing(best_loss(curve_of(peer), steps, objective), _final(peer, objective)) for peer in reached]
        if math.isfinite(standings[0].so_far):
            checkpoints.append(_checkpoint(steps, steps / length, standings))
    return Pruning(
        source=leader.curve_source,
        checkpoints=tuple(checkpoints),
        objective=objective,
        last_steps=int(NEARLY_DONE_SHARE * length),
    )


def _checkpoint(steps: int, share: float, standings: Sequence[_Standing]) -> Checkpoint:
    """The checkpoint that follows from where earlier trials stood at it. The leader is the first of them."""
    leader = standings[0]
    finished = [standing for standing in standings if math.isfinite(standing.so_far + standing.final)]
    best = sorted(finished, key=lambda standing: standing.final)[:FITTED_TRIALS]
    forecast = _fit(best, usual_slope=share**SLOPE_POWER)
    error = math.sqrt(fmean((standing.final - forecast(standing.so_far)) ** 2 for standing in best))

    losses = sorted(standing.so_far for standing in standings)
    last_of_the_best_third = losses[max(1, (len(losses) + 1) // ONE_IN) - 1]
    last_with_a_chance = forecast.inverse(leader.final + MARGIN * error)
    bar = max(leader.so_far, last_of_the_best_third, last_with_a_chance)
    return Checkpoint(steps=steps, bar=bar, forecast=forecast)


def _fit(standings: Sequence[_Standing], usual_slope: float) -> Line:
    """The line from a trial's loss so far to its final loss. With few trials, its slope stays near the usual one."""
    so_far, final = zip(*standings, strict=True)
    slope = usual_slope
    if len(set(so_far)) > 1:
        fitted = min(max(linear_regression(so_far, final).slope, 0.0), 1.0)
        slope = fmean([usual_slope, fitted], weights=[USUAL_WEIGHT, len(standings) - 1])
    return Line(slope=slope, intercept=fmean(final) - slope * fmean(so_far))


def _final(trial: Trial, objective: Objective) -> float:
    return math.inf if trial.score is None else objective.loss(trial.score)


def can_guide_pruning(trial: Trial, curve: Sequence[Point]) -> bool:
    """Whether a finished trial's curve could be watched as it came, and is long enough for a checkpoint."""
    return bool(trial.curve_source) and any(_checkpoint_steps(length_of(curve)))


def best_loss(curve: Sequence[Point], steps: int, objective: Objective) -> float:
    """The best of a curve's first values, as a loss. One bad epoch must not end a good trial."""
    return min((objective.loss(point.loss) for point in curve if point.tokens < steps), default=math.inf)


def length_of(curve: Sequence[Point]) -> int:
    """How many values a command reported. A long curve does not keep them all."""
    return curve[-1].tokens + 1 if curve else 0


def _checkpoint_steps(length: int) -> Iterator[int]:
    steps = max(FEWEST_STEPS, round(FIRST_SHARE * length))
    while steps <= LAST_SHARE * length:
        yield steps
        steps *= 2


def _leading_trial(history: History, code: str) -> Trial | None:
    """The latest scored trial of the best feasible candidate with this code."""
    for candidate in history.ranked(top=PEERS):
        if candidate.setting_id == code and not history.is_infeasible(candidate.id):
            return [trial for trial in history.comparable_trials(candidate.id) if trial.sound][-1]
    return None


def _peers(history: History, code: str, source: str) -> Iterator[Trial]:
    """The trials whose curves a new one is measured against, the latest first. A candidate counts once."""
    for trial in reversed(history.trials.values()):
        is_alike = trial.curve_source == source and history.candidates[trial.candidate].setting_id == code
        is_a_rerun = trial.proposer in _ROLES and trial.proposer not in (Role.START, Role.SUBMIT)
        counts = (trial.sound or trial.pruned) and history.is_comparable(trial)
        if is_alike and counts and not is_a_rerun and not history.is_infeasible(trial.candidate):
            yield trial
