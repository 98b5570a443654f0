"""What a candidate's trial costs. On a ladder with a time limit, a dearer one has to promise more."""

import math

from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Candidate
from nightloop.search.proposal import Situation

COST_AVERSION = 0.5
"""An expected improvement is divided by the cost to this power. With 1, a search would linger among cheap failures."""
LEAST_SECONDS = 1.0
"""Added to every trial's length, as even the shortest has its overhead."""


def counts_costs(situation: Situation) -> bool:
    """Without a time limit no clock is read, so that a search on a token budget repeats exactly."""
    return situation.config.budget.is_ladder and math.isfinite(situation.seconds_left)


def seconds_of(history: History, candidate: Candidate) -> float:
    """The length of a candidate's longest trial at the history's rung."""
    return LEAST_SECONDS + max((trial.seconds for trial in history.final_trials(candidate.id)), default=0)
