"""What the surrogate learns from: a bounded sample of the history, so that it is as quick in a week as in an hour."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nightloop.config.constraints import first_breach
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Candidate, ImportedTrial, Trial
from nightloop.search.design import Design
from nightloop.search.proposal import Situation
from nightloop.search.proposers.imported import imported_excess, imported_measures, imported_sample

BEST_KEPT = 160
LATEST_KEPT = 96
INCOMPARABLE_KEPT = 48
"""It learns from so many of the best candidates, of the latest, and of the best under earlier conditions."""
SCORES_TO_DROP_ESTIMATES = 6
"""Once so many candidates have scores, a pruned trial counts only as no gain. Its estimate is too rough to fit."""


@dataclass(frozen=True, kw_only=True)
class Observation:
    """What one design's trials have shown under one set of conditions."""

    design: Design
    candidate: Candidate | None
    """An imported trial has none."""
    conditions: str | None
    """The name of the feature that marks other conditions, by which the surrogate learns how far they carry over."""
    losses: list[float]
    """If it was only ever pruned, there are none, or early in a search those that it was heading for."""
    measures: dict[str, float]
    """The means of the numbers that a constraint may name. They are left out if there is no constraint."""
    failed: bool
    """Whether any of its trials failed."""
    feasible: bool
    """It is taken to be so until a trial has shown otherwise."""
    could_win: bool
    """Whether it is feasible, has never failed, and has a score under the present conditions."""


def observe(situation: Situation, also: Sequence[Candidate] = ()) -> tuple[list[Observation], list[Design]]:
    """The results to learn from, and the designs whose first result is on its way. `also` are never left out."""
    history = situation.history
    observations = [_imported(situation, trial) for trial in imported_sample(history)]
    pending = []
    for candidate, trials in _trials_to_learn_from(history, also):
        if any(trial.sound or trial.at_fault or trial.pruned for trial in trials):
            observations.append(_own(situation, candidate, trials))
        elif not trials[-1].state.finished:
            pending.append(situation.moves.design(candidate))
    return observations, pending


def guiding_losses(history: History, trials: Sequence[Trial]) -> list[float]:
    """These trials' losses or, if there are none, those that the pruned ones were heading for."""
    return history.losses(trials) or [
        history.objective.loss(trial.estimate) for trial in trials if trial.estimate is not None
    ]


def _own(situation: Situation, candidate: Candidate, trials: list[Trial]) -> Observation:
    history = situation.history
    constraints = history.objective.constraints
    is_foul = candidate.id in history.fouls
    is_scored = any(trial.sound for trial in trials)
    measures = history.mean_measures(trials) if constraints else {}
    failed = is_foul or any(trial.at_fault for trial in trials)
    feasible = not is_scored or first_breach(constraints, measures) is None
    conditions = _conditions(history, trials[0])
    needs_estimates = len(history.ranked(top=SCORES_TO_DROP_ESTIMATES)) < SCORES_TO_DROP_ESTIMATES
    losses = guiding_losses(history, trials) if needs_estimates else history.losses(trials)
    return Observation(
        design=situation.moves.design(candidate),
        candidate=candidate,
        conditions=conditions,
        losses=[] if is_foul else losses,
        measures=measures,
        failed=failed,
        feasible=feasible,
        could_win=is_scored and feasible and not failed and conditions is None,
    )


def _imported(situation: Situation, trial: ImportedTrial) -> Observation:
    """An imported trial, as if it had trained the first start candidate under conditions of its own."""
    history = situation.history
    _, start = situation.starts[0]
    untuned = {name: value for name, value in start.params.items() if name not in situation.config.space}
    return Observation(
        design=Design(start.setting, untuned | dict(trial.params)),
        candidate=None,
        conditions=f"imported={trial.source}",
        losses=[] if trial.score is None else [history.objective.loss(trial.score)],
        measures=imported_measures(history, trial),
        failed=trial.score is None,
        feasible=imported_excess(history, trial) == 0,
        could_win=False,
    )


def _trials_to_learn_from(history: History, also: Sequence[Candidate]) -> Iterator[tuple[Candidate, list[Trial]]]:
    """Each kept candidate with its trials: once for the present conditions, and once for earlier ones."""
    kept = history.best_and_latest(BEST_KEPT, LATEST_KEPT) + history.ranked(comparable=False, top=INCOMPARABLE_KEPT)
    distinct = {candidate.id: candidate for candidate in [*kept, *also, history.champion()] if candidate}
    for candidate in distinct.values():
        for trials in (history.comparable_trials(candidate.id), history.incomparable_trials(candidate.id)):
            if trials:
                yield candidate, trials


def _conditions(history: History, trial: Trial) -> str | None:
    if history.is_comparable(trial):
        return None
    if trial.inputs == history.inputs:
        return "other hardware"
    return f"inputs={trial.inputs}"
