"""Whether the champion has reached loop.yaml's `target`, by the search's own work."""

from statistics import fmean

from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import FRESH_SEEDS, InputChange
from nightloop.search.verdicts.champion import crowned_champion


def target_reached(history: History, target: float | None) -> bool:
    """Whether the champion's mean is at the target, on seeds that had no part in making it champion."""
    champion = crowned_champion(history)
    if target is None or champion is None:
        return False
    if history.repeats(champion.id):  # there is no luck to leave out
        trials = history.comparable_trials(champion.id)
        scores_needed = 1
    else:
        trials = history.fresh_champion_trials()
        scores_needed = FRESH_SEEDS
    losses = history.losses(trials)
    if len(losses) < scores_needed or any(trial.at_fault for trial in trials):
        return False
    return fmean(losses) <= _target_loss(history, target)


def target_in_sight(history: History, target: float | None) -> bool:
    """Whether the leader's mean is at the target. That may be luck, but confirming it would end the search."""
    leader = history.leader()
    if target is None or leader is None or history.is_infeasible(leader.id):
        return False
    return fmean(history.losses(history.comparable_trials(leader.id))) <= _target_loss(history, target)


def effective_target(history: History, target: float) -> float:
    """The score to reach.

    That is `target`, unless a change of inputs alone has carried the champion past it. The search then still has to
    gain what it was short of before the change.
    """
    change = history.input_change
    if change is None or change.target != target or change.shortfall <= 0:
        return target
    loss_since_change = history.loss(change.champion or "")
    if loss_since_change is None or loss_since_change > history.objective.loss(target):
        return target
    return history.objective.loss(loss_since_change - change.shortfall)  # `loss` is its own inverse


def input_change(history: History, version: int, target: float | None) -> InputChange:
    """The record of a change of inputs that is seen now. `target` is one that was set for the inputs before it."""
    champion = history.champion()
    if target is None or champion is None:
        return InputChange(version=version, trials=history.finished)

    losses = history.losses(history.fresh_champion_trials()) or history.losses(history.comparable_trials(champion.id))
    earlier_change = history.input_change
    if losses:
        shortfall = fmean(losses) - _target_loss(history, target)
    elif earlier_change and earlier_change.target == target:  # the champion has not run since that change
        shortfall = earlier_change.shortfall
    else:
        shortfall = 0.0
    return InputChange(
        version=version,
        trials=history.finished,
        champion=champion.id,
        target=target,
        shortfall=shortfall,
    )


def _target_loss(history: History, target: float) -> float:
    """The score to reach, turned so that lower is better."""
    return history.objective.loss(effective_target(history, target))
