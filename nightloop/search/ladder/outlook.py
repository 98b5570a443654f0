"""The history as the proposers see it under a ladder, with a forecast of the final score in the place of each score."""

from collections.abc import Sequence
from dataclasses import replace

from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Candidate, Trial, Verdict
from nightloop.search.ladder.forecast import Forecasts
from nightloop.search.proposers.observations import LATEST_KEPT

OPTIMISM = 0.3
"""A forecast counts as better by so many standard deviations of its difference from the best climber's.

Without it, proposers would go on refining what is best in short trials, of which a climb has nothing more to tell.
"""


class Outlook(History):
    """A view of a history, which is only to be read. So every proposer aims at the final budget without knowing of it.

    A candidate's trials are those at the highest rung that it has reached, moved so that their mean is its forecast.
    What has no forecast is as at the shortest rung.
    """

    def __init__(self, history: History, rungs: Sequence[float], forecasts: Forecasts) -> None:
        vars(self).update(vars(history.at(rungs[0])))
        self._history = history
        self._views = {rung: history.at(rung) for rung in rungs}
        self._shortest = self._views[rungs[0]]
        self._forecasts = forecasts.by_id
        self._losses = _hopeful_losses(forecasts, shortest=rungs[0])
        self._order = sorted(self._losses, key=self._rank)

    def comparable_trials(self, candidate: str) -> list[Trial]:
        forecast = self._forecasts.get(candidate)
        if forecast is None:  # a pruned trial's estimate is of a short trial's score
            trials = self._shortest.comparable_trials(candidate) or self._history.trials_of(candidate)
            return [replace(trial, score=None, estimate=None, budget=self.final_budget) for trial in trials]
        view = self._views[forecast.rung]
        shift = self.objective.loss(self._losses[candidate] - (view.loss(candidate) or 0))
        moved = [
            replace(trial, score=trial.score + shift, budget=self.final_budget)
            for trial in view.comparable_trials(candidate)
            if trial.score is not None
        ]
        return moved + self._failures(candidate)

    def loss(self, candidate: str) -> float | None:
        return self._losses.get(candidate)

    def is_infeasible(self, candidate: str) -> bool:
        forecast = self._forecasts.get(candidate)
        return forecast is not None and self._views[forecast.rung].is_infeasible(candidate)

    def repeats(self, candidate: str) -> bool:
        return self._shortest.repeats(candidate)

    def ranked(self, comparable: bool = True, top: int | None = None) -> list[Candidate]:
        if not comparable:
            return self._shortest.ranked(comparable=False, top=top)
        return [self.candidates[key] for key in self._order[:top]]

    def best_and_latest(self, best: int, latest: int) -> list[Candidate]:
        return super().best_and_latest(best, min(latest, LATEST_KEPT))  # no older ones have forecasts

    @property
    def champion_verdict(self) -> Verdict | None:
        return self._history.champion_verdict

    def _rank(self, candidate: str) -> tuple[bool, bool, float]:
        return self.is_infeasible(candidate), bool(self._failures(candidate)), self._losses[candidate]

    def _failures(self, candidate: str) -> list[Trial]:
        """Its failures at any rung."""
        return [trial for trial in self.trials_of(candidate) if trial.at_fault and self.is_current(trial)]


def _hopeful_losses(forecasts: Forecasts, shortest: float) -> dict[str, float]:
    rival = next((forecast for forecast in forecasts if forecast.rung > shortest), None)
    losses = {}
    for forecast in forecasts:
        doubt = forecast.doubt_against(rival) if rival else 0.0
        losses[forecast.candidate.id] = forecasts.loss_at(forecast.gap - OPTIMISM * doubt)
    return losses
