"""Whether noise leaves it in doubt that a candidate keeps the constraints.

The best feasible candidate usually lies close to a bound, and of many that do, some look feasible only by luck.
"""

import math
from statistics import fmean, stdev

from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import FRESH_SEEDS, Candidate
from nightloop.search.verdicts.noise import last_rerun, with_allowance

DOUBTFUL_ERRORS = 1.5
"""A metric is in doubt while its mean is within so many standard errors of a bound."""


class BoundNoise:
    """How much each constrained metric varies between the trials of one candidate, as a share of its size."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._shares = {
            constraint.metric: _relative_deviation(history, constraint.metric)
            for constraint in history.objective.constraints
        }

    @property
    def is_noisy(self) -> bool:
        return any(self._shares.values())

    def is_in_doubt(self, candidate: Candidate) -> bool:
        """Whether another trial may well take the candidate across a bound. The mean of three trials settles it."""
        if not self.is_noisy:
            return False
        trials = [trial for trial in self._history.comparable_trials(candidate.id) if trial.sound]
        if len(trials) >= FRESH_SEEDS:
            return False
        means = self._history.mean_measures(trials)

        is_near_a_bound = False
        for constraint in self._history.objective.constraints:
            mean = means.get(constraint.metric)
            if mean is None:
                return False
            error = self._shares[constraint.metric] * abs(mean) / math.sqrt(len(trials))
            if abs(constraint.excess(mean)) < DOUBTFUL_ERRORS * error:
                is_near_a_bound = True
            elif not constraint.is_kept_by(mean):
                return False  # it clearly breaks this one, whatever the others do
        return is_near_a_bound


def _relative_deviation(history: History, metric: str) -> float:
    """The standard deviation of a metric as a share of its size, on the high side while few reruns show it."""
    shares = []
    degrees = 0
    for candidate in last_rerun(history):
        measures = (history.measures(trial) for trial in history.comparable_trials(candidate) if trial.sound)
        values = [measure[metric] for measure in measures if metric in measure]
        if len(values) > 1 and any(values):
            shares.append(stdev(values) / fmean(map(abs, values)))
            degrees += len(values) - 1
    return with_allowance(fmean(shares), degrees) if shares else 0.0
