"""The search's clock and limits, and how many more trials fit into them."""

import math
import time
from dataclasses import dataclass
from itertools import islice
from statistics import median

from nightloop.runs.ledger.recorder import Recorder
from nightloop.runs.ledger.records import State
from nightloop.training.job import TrialBudget

CLOCK_SAVE_SECONDS = 5
"""A kill loses no more of the running time than this."""
PACE_TRIALS = 32
"""The length of a trial is estimated from so many of the latest."""
SHORT_TRIAL_SECONDS = 120
"""Up to here the next trial is proposed ahead. A longer one is worth a moment's wait for the very latest result."""


@dataclass(frozen=True)
class Limits:
    """How many trials and how much running time a search may take. Both count from its very first run."""

    trials: float = math.inf
    seconds: float = math.inf


class Pacing:
    """Keeps the search's clock, and answers what still fits into its limits."""

    def __init__(self, recorder: Recorder, limits: Limits, budget: TrialBudget, budget_is_deadline: bool) -> None:
        self.limits = limits
        self._recorder = recorder
        self._budget = budget
        self._clock_zero: float | None = None
        self._fixed_seconds = 0.0
        """How long every trial takes, or 0 if that is not known beforehand."""
        if budget.seconds and not budget_is_deadline:
            self._fixed_seconds = budget.seconds

    @property
    def elapsed(self) -> float:
        """The running time over all runs, in seconds."""
        if self._clock_zero is None:
            return self._recorder.metadata.elapsed
        return time.monotonic() - self._clock_zero

    def start_clock(self) -> None:
        """Let the clock run, if it does not yet. It starts with a run's first trial, so that setting up is free."""
        if self._clock_zero is None:
            self._clock_zero = time.monotonic() - self.elapsed

    def save_clock_if_due(self) -> None:
        if self.elapsed - self._recorder.metadata.elapsed > CLOCK_SAVE_SECONDS:
            self._recorder.save_elapsed(self.elapsed)

    def has_room_for_a_trial(self) -> bool:
        """Whether one more trial would stay within both limits."""
        history = self._recorder.history
        begun = history.finished + history.counts[State.RUNNING]
        return begun < self.limits.trials and self._has_time_for_a_trial()

    def is_out_of_time(self) -> bool:
        """Whether the time limit ends the search now."""
        if self._has_time_for_a_trial():
            return False
        # A running trial of fixed length was begun because it fits. Any other's length is unknown, so it is cut off.
        return not (self._fixed_seconds and self._recorder.history.counts[State.RUNNING])

    def is_worth_proposing_ahead(self, workers: int) -> bool:
        """Whether to propose the next trial before a worker is free for it."""
        if workers == 0:
            return False
        if workers == 1 and not self._budget.seconds:
            return False  # so that the search repeats exactly
        length = self._typical_trial_seconds()
        next_trial_ends = self.elapsed + 2 * length  # it begins when a running one has ended
        return 0 < length < SHORT_TRIAL_SECONDS and next_trial_ends < self.limits.seconds

    def horizon(self, workers: int) -> float:
        """How many trials the search will have at its limit, so that some can be kept for a closing verdict."""
        length = self._typical_trial_seconds()
        if math.isinf(self.limits.seconds) or length <= 0:
            return self.limits.trials
        seconds_left = self.limits.seconds - self.elapsed
        trials_that_fit = int(workers * seconds_left / length)
        return min(self.limits.trials, self._recorder.history.finished + trials_that_fit)

    def _has_time_for_a_trial(self) -> bool:
        return self.elapsed + self._fixed_seconds <= self.limits.seconds

    def _typical_trial_seconds(self) -> float:
        newest_first = reversed(self._recorder.history.trials.values())
        whole = (trial for trial in newest_first if not trial.pruned)  # a verdict's trials are never pruned
        lengths = (trial.ended - trial.started for trial in whole if trial.ended and trial.started)
        latest = list(islice(lengths, PACE_TRIALS))
        return median(latest) if latest else self._fixed_seconds
