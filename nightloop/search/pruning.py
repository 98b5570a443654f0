"""`search.prune`: which curves are hopeless.

At *checkpoints* that double, a trial goes on if its best value so far is among the best third of those that got as far.
That is asynchronous successive halving (Li et al., 2020). Alone, it ends the slow starters, which are often the best,
and a proposer then learns to avoid them. So a trial also goes on while its *estimate* is ahead of the leader's score.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from nightloop.config.objective import Objective
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Point, Role, Trial

ONE_IN = 3
"""One trial in so many passes a checkpoint by its rank."""
FEWEST_STEPS = 2
"""The first value often comes before any training, so it decides nothing."""
LAST_SHARE = 2 / 3
"""No checkpoint lies beyond this share of the leader's curve."""
NEARLY_DONE_SHARE = 0.9
"""A trial that has got this far is left to finish."""
LASTING_SHARE = 0.5
"""So much of a pruned trial's distance from the leader is expected to last, as curves draw together."""
PEERS = 128
"""So many of the latest trials set the bars."""
_ROLES = frozenset(Role)

CurveOf = Callable[[Trial], Sequence[Point]]


@dataclass(frozen=True, kw_only=True)
class Patience:
    """How long a trial gets the benefit of the doubt."""

    first_share: float
    """The first checkpoint is at this share of the leader's curve."""
    optimism: float
    """Each further doubling of a trial's steps is taken to gain so many times what the last one did."""


BLIND_PROPOSERS = ("random", "grid")
FOR_BLIND_PROPOSERS = Patience(first_share=0.04, optimism=0.25)
FOR_LEARNING_PROPOSERS = Patience(first_share=0.08, optimism=1.5)
"""Their candidates are closer together, and a wrong stop also turns them away from its neighbours."""


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A point at which a trial is judged. Its figures are losses, so lower is better."""

    steps: int
    """How many values the trial has reported by then."""
    bar: float
    """The best loss so far of the last trial in the best third."""
    leaders_loss: float
    """The leader's best loss so far."""


@dataclass(frozen=True, kw_only=True)
class Pruning:
    """The checkpoints of one trial. They travel with its job, so its worker needs nobody to stop it."""

    source: str
    """The place of the curve that they apply to."""
    checkpoints: tuple[Checkpoint, ...]
    length: int
    """That of the leader's curve."""
    leaders_final_loss: float
    optimism: float
    objective: Objective

    def estimate_if_hopeless(self, curve: Sequence[Point], steps: int) -> float | None:
        """The score that a trial is heading for, if it fails the last checkpoint that it has reached.

        `steps` counts values that were not finite too. If all were such, the estimate is infinite.
        """
        reached = [checkpoint for checkpoint in self.checkpoints if checkpoint.steps <= steps]
        if not reached or steps > NEARLY_DONE_SHARE * self.length:
            return None
        checkpoint = reached[-1]
        loss = best_loss(curve, checkpoint.steps, self.objective)
        if loss <= max(checkpoint.bar, checkpoint.leaders_loss):
            return None
        if math.isinf(loss):
            return self.objective.loss(loss)

        latest_gain = best_loss(curve, checkpoint.steps // 2, self.objective) - loss
        own_gain_to_come = self.optimism * latest_gain * math.log2(self.length / checkpoint.steps)
        leaders_gain_to_come = checkpoint.leaders_loss - self.leaders_final_loss
        behind = loss - max(own_gain_to_come, leaders_gain_to_come) - self.leaders_final_loss
        if behind <= 0:
            return None
        return self.objective.loss(self.leaders_final_loss + LASTING_SHARE * behind)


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
    patience = FOR_BLIND_PROPOSERS if trial.proposer in BLIND_PROPOSERS else FOR_LEARNING_PROPOSERS
    leaders_curve = curve_of(leader)
    curves = [curve_of(peer) for peer in islice(_peers(history, code, leader.curve_source), PEERS)]
    checkpoints = [
        Checkpoint(
            steps=steps,
            bar=_bar(curves, steps, objective),
            leaders_loss=best_loss(leaders_curve, steps, objective),
        )
        for steps in _checkpoint_steps(length_of(leaders_curve), patience)
    ]
    return Pruning(
        source=leader.curve_source,
        checkpoints=tuple(checkpoints),
        length=length_of(leaders_curve),
        leaders_final_loss=objective.loss(leader.score),
        optimism=patience.optimism,
        objective=objective,
    )


def can_guide_pruning(trial: Trial, curve: Sequence[Point]) -> bool:
    """Whether a finished trial's curve could be watched as it came, and is long enough for a checkpoint."""
    return bool(trial.curve_source) and LAST_SHARE * length_of(curve) >= FEWEST_STEPS


def best_loss(curve: Sequence[Point], steps: int, objective: Objective) -> float:
    """The best of a curve's first values, as a loss. One bad epoch must not end a good trial."""
    return min((objective.loss(point.loss) for point in curve if point.tokens < steps), default=math.inf)


def length_of(curve: Sequence[Point]) -> int:
    """How many values a command reported. A long curve does not keep them all."""
    return curve[-1].tokens + 1 if curve else 0


def _checkpoint_steps(length: int, patience: Patience) -> Iterator[int]:
    steps = max(FEWEST_STEPS, round(patience.first_share * length))
    while steps <= LAST_SHARE * length:
        yield steps
        steps *= 2


def _bar(curves: Sequence[Sequence[Point]], steps: int, objective: Objective) -> float:
    """The worst loss with which one more trial would be in the best third of those that got so far."""
    losses = sorted(best_loss(curve, steps, objective) for curve in curves if length_of(curve) >= steps)
    places = max(1, (len(losses) + 1) // ONE_IN)
    return max(losses[:places], default=math.inf)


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
