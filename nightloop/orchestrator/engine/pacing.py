"""The search's clock and limits, and how many more trials fit into them."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from statistics import fmean, median

from nightloop.runs.ledger.recorder import Recorder
from nightloop.runs.ledger.records import State, Trial
from nightloop.training.job import TrialBudget

CLOCK_SAVE_SECONDS = 5
"""A kill loses no more of the running time than this."""
PACE_TRIALS = 32
"""The length of a trial is estimated from so many of the latest."""
SLOWDOWN = 1.05
SPARE_SECONDS = 2
"""The closing is planned as if trials took longer by that factor, and the limit came so many seconds sooner."""
SHORT_TRIAL_SECONDS = 120
"""Up to here the next trial is proposed ahead. A longer one is worth a moment's wait for the very latest result."""


@dataclass(frozen=True)
class Limits:
    """How many trials and how much running time a search may take. Both count from its very first run."""

    trials: float = math.inf
    seconds: float = math.inf
    by_the_wall: bool = False
    """Whether somebody expects the end after `seconds`, so that waiting for an agent counts as running time."""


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

    def stop_clock_if_idle(self) -> None:
        """Let the clock stand until the next trial begins, if none is running."""
        is_idle = self._recorder.history.counts[State.RUNNING] == 0
        if is_idle and self._clock_zero is not None and not self.limits.by_the_wall:
            self._recorder.save_elapsed(self.elapsed)
            self._clock_zero = None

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
        """How many trials the search will have at its limit, so that some can be kept for a closing verdict.

        It errs on the low side, as a test that the limit cuts off proves nothing.
        """
        length = self._closing_trial_seconds() * SLOWDOWN
        if math.isinf(self.limits.seconds) or length <= 0:
            return self.limits.trials
        history = self._recorder.history
        seconds_left = self.limits.seconds - self.elapsed - SPARE_SECONDS

        now = time.time()
        running = history.trials_in(State.RUNNING)
        busy_for = [max(0, length - (now - (trial.started or now))) for trial in running]
        busy_for += [0] * (workers - len(running))
        trials_that_fit = sum(int(max(0, seconds_left - seconds) / length) for seconds in busy_for)
        return min(self.limits.trials, history.finished + len(running) + trials_that_fit)

    def _closing_trial_seconds(self) -> float:
        """How long a trial of the closing test would take. Its two sides may be far slower than most candidates."""
        history = self._recorder.history
        sides = filter(None, (history.champion(), history.leader()))
        lengths = [_median_length(reversed(history.trials_of(side.id))) for side in sides]
        return max(self._typical_trial_seconds(), fmean(lengths or [0]))

    def _has_time_for_a_trial(self) -> bool:
        return self.elapsed + self._fixed_seconds <= self.limits.seconds

    def _typical_trial_seconds(self) -> float:
        return _median_length(reversed(self._recorder.history.trials.values())) or self._fixed_seconds


def _median_length(newest_first: Iterable[Trial]) -> float:
    """The median length of the latest trials that have run to their end, or 0 if none has."""
    whole = (trial for trial in newest_first if not trial.pruned)
    lengths = (trial.ended - trial.started for trial in whole if trial.ended and trial.started)
    latest = list(islice(lengths, PACE_TRIALS))
    return median(latest) if latest else 0.0
