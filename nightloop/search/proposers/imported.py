"""The imported trials that the proposers learn from."""

import heapq
import math
from weakref import WeakKeyDictionary

from nightloop.config.constraints import total_excess
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import ImportedTrial

BEST_KEPT = 96
OTHERS_KEPT = 64
_samples: WeakKeyDictionary[History, tuple[int, list[ImportedTrial]]] = WeakKeyDictionary()
"""Each history's last sample, and from how many trials it was taken. Those are only ever added to."""


def imported_sample(history: History) -> list[ImportedTrial]:
    """The best of the imported trials, and others at even intervals, which show what to avoid."""
    trials = history.imported
    count, sample = _samples.get(history, (0, []))
    if count != len(trials):
        best = heapq.nsmallest(BEST_KEPT, trials, key=lambda trial: _rank(history, trial))
        others = trials[:: math.ceil(len(trials) / OTHERS_KEPT)]
        sample = list({trial.key: trial for trial in [*best, *others]}.values())
        _samples[history] = (len(trials), sample)
    return sample


def imported_measures(history: History, trial: ImportedTrial) -> dict[str, float]:
    """Every number of an imported trial that a constraint may name."""
    if trial.score is None:
        return {}
    return {history.objective.metric: trial.score} | trial.metrics


def imported_excess(history: History, trial: ImportedTrial) -> float:
    return total_excess(history.objective.constraints, imported_measures(history, trial))


def _rank(history: History, trial: ImportedTrial) -> tuple[float, float]:
    if trial.score is None:
        return math.inf, math.inf
    return imported_excess(history, trial), history.objective.loss(trial.score)
