"""Which candidate climbs to a rung: the one that is expected to gain most over those that are there already."""

from collections.abc import Container, Iterable

import numpy as np

from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Candidate
from nightloop.search.ladder.forecast import Forecast, Forecasts
from nightloop.search.model.gaussian_process import log_expected_improvement
from nightloop.search.proposers.costs import COST_AVERSION, seconds_of

CLIMB = "climb"
"""The proposer of a known candidate's first trial at a higher rung."""
HOPELESS = 2.5
"""A candidate whose forecast is so many standard deviations behind the best of a rung does not climb to it."""
BOLDNESS = 1.5
"""A factor on those deviations, when the others are weighed. The forecasts are surer than they have reason to be."""
MOST_SPOILED = 2
"""A candidate gives up a climb once the machine has spoiled it this often."""


def best_climber(
    history: History,
    forecasts: Forecasts,
    *,
    source: float,
    target: float,
    counts_costs: bool,
    among: Container[str] | None = None,
) -> Candidate | None:
    """The best of the candidates that stand at `source` to try at `target`, unless all are hopeless.

    With `counts_costs`, one whose trials take longer has to promise more. `among` has the ids of those that may climb,
    if not all may.
    """
    waiting = [forecast for forecast in forecasts if forecast.rung == source]
    waiting = [forecast for forecast in waiting if among is None or forecast.candidate.id in among]
    waiting = [forecast for forecast in waiting if may_climb(history, forecast.candidate, source)]
    # A constraint may be one that only a longer training can keep.
    waiting = _feasible(history, waiting) or waiting
    if not waiting:
        return None

    there = [
        forecast
        for forecast in _feasible(history, forecasts)
        if forecast.rung >= target or _is_on_its_way(history, forecast.candidate, target)
    ]
    if not there:
        return waiting[0].candidate
    rival = there[0]
    gaps = np.array([forecast.gap for forecast in waiting])
    doubts = np.array([forecast.doubt_against(rival) for forecast in waiting])
    is_hopeful = gaps - HOPELESS * doubts < rival.gap
    if not is_hopeful.any():
        return None
    ratings = log_expected_improvement(rival.gap, gaps, BOLDNESS * doubts)
    if counts_costs:
        ratings -= COST_AVERSION * np.log([seconds_of(history.at(source), forecast.candidate) for forecast in waiting])
    return waiting[np.where(is_hopeful, ratings, -np.inf).argmax()].candidate


def may_climb(history: History, candidate: Candidate, source: float) -> bool:
    """Whether a candidate has never failed, and has had no chance above that rung."""
    trials = [trial for trial in history.trials_of(candidate.id) if history.is_current(trial)]
    if any(trial.at_fault for trial in trials):
        return False
    above = [trial for trial in trials if (trial.budget or 0) > source]
    return all(trial.spoiled for trial in above) and len(above) < MOST_SPOILED


def _is_on_its_way(history: History, candidate: Candidate, rung: float) -> bool:
    trials = history.trials_of(candidate.id)
    return any(not trial.state.finished and (trial.budget or 0) >= rung for trial in trials)


def _feasible(history: History, forecasts: Iterable[Forecast]) -> list[Forecast]:
    if not history.objective.constraints:
        return list(forecasts)
    return [forecast for forecast in forecasts if not history.at(forecast.rung).is_infeasible(forecast.candidate.id)]
