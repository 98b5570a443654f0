"""`search.prune`: which curves are hopeless.

It is asynchronous successive halving (Li et al., 2020). At *checkpoints* that double, a trial goes on only if its best
value so far is among the best third of those that got as far. We add one exception: a trial goes on while it is level
with where the leader was, so a leader that started slowly makes room for others that do.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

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
_ROLES = frozenset(Role)

CurveOf = Callable[[Trial], Sequence[Point]]


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A point at which a trial is judged. Both figures are losses, so lower is better."""

    steps: int
    """How many values the trial has reported by then."""
    bar: float
    """A trial whose best so far is above this is hopeless."""
    gain_to_come: float
    """How much the leader gained after this point."""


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
        return self.objective.loss(loss - checkpoint.gain_to_come)


def pruning_for(history: History, trial: Trial, curve_of: CurveOf) -> Pruning | None:
    """The checkpoints of a trial that is about to run, or None if it has to run to its end.

    Only a proposer's new candidate is ever pruned, and only by the curves of the same code.
    """
    if trial.proposer in _ROLES or len(history.trials_of(trial.candidate)) > 1:
        return None
    code = history.candidates[trial.candidate].setting_id
    leader = _leading_trial(history, code)
    if leader is None or leader.score is None or not can_guide_pruning(leader, curve_of(leader)):
        return None

    objective = history.objective
    leaders_curve = curve_of(leader)
    curves = [curve_of(peer) for peer in islice(_peers(history, code, leader.curve_source), PEERS)]
    checkpoints = []
    for steps in _checkpoint_steps(length_of(leaders_curve)):
        leaders_loss = best_loss(leaders_curve, steps, objective)
        losses = sorted(best_loss(curve, steps, objective) for curve in curves if length_of(curve) >= steps)
        places = max(1, (len(losses) + 1) // ONE_IN)
        checkpoint = Checkpoint(
            steps=steps,
            bar=max([leaders_loss, *losses[:places]]),
            gain_to_come=leaders_loss - objective.loss(leader.score),
        )
        checkpoints.append(checkpoint)
    last_steps = int(NEARLY_DONE_SHARE * length_of(leaders_curve))
    return Pruning(
        source=leader.curve_source, checkpoints=tuple(checkpoints), objective=objective, last_steps=last_steps
    )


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
