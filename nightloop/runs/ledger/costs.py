"""How long a trial of a given budget takes, as a search has measured it."""

from dataclasses import dataclass
from itertools import islice
from statistics import median

from nightloop.runs.ledger.history import History

MEASURED_TRIALS = 32
"""The cost is that of so many of the latest trials."""


@dataclass(frozen=True, kw_only=True)
class Cost:
    """The time for which a trial keeps a worker, as a straight line in its budget."""

    overhead_seconds: float
    """For building, scoring and all else that does not grow with the budget."""
    seconds_per_unit: float
    """For one second or token of budget. It is 0 for tokens until a trial has shown their speed."""

    def seconds_for(self, budget: float) -> float:
        return self.overhead_seconds + self.seconds_per_unit * budget


def measured_cost(history: History, is_timed: bool) -> Cost:
    """The cost that the latest trials with a score have shown, under the present conditions."""
    whole = (
        (trial.budget, trial.seconds, trial.ended - trial.started)
        for trial in reversed(history.trials.values())
        if trial.sound and trial.budget and trial.started and trial.ended and history.is_current(trial)
    )
    latest = list(islice(whole, MEASURED_TRIALS))
    if not latest:
        return Cost(overhead_seconds=0.0, seconds_per_unit=1.0 if is_timed else 0.0)

    seconds_per_unit = median(working / budget for budget, working, _ in latest)
    if is_timed:
        # A command may stop well before its budget. Whatever it takes beyond that, such as its imports, is overhead.
        seconds_per_unit = min(1.0, seconds_per_unit) if history.traits.budget_is_deadline else 1.0
    overhead = median(length - seconds_per_unit * budget for budget, _, length in latest)
    return Cost(overhead_seconds=max(0.0, overhead), seconds_per_unit=seconds_per_unit)
