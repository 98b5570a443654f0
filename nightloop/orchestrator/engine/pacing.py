"""The search's clock and limits, and how many more trials fit into them."""

import heapq
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from statistics import fmean, median
from typing import NamedTuple, Self

from nightloop.config.budget import Budget
from nightloop.runs.ledger.costs import Cost, measured_cost
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.recorder import Recorder
from nightloop.runs.ledger.records import State, Trial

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

    @classmethod
    def of(cls, budget: Budget) -> Self:
        """The limits that loop.yaml sets."""
        return cls(trials=budget.trials or math.inf, seconds=budget.total or math.inf)


class TimeLeft(NamedTuple):
    """The seconds that remain once the running and the queued trials have had theirs."""

    in_all: float
    """Summed over the workers."""
    longest: float
    """On the worker that is free first."""


class _MeasuredCost(NamedTuple):
    """A cost, with the history that showed it and how many trials that had finished."""

    cost: Cost
    history: History
    finished: int


class Pacing:
    """Keeps the search's clock, and answers what still fits into its limits."""

    def __init__(self, recorder: Recorder, limits: Limits, budget: Budget, budget_is_deadline: bool) -> None:
        self.limits = limits
        self._recorder = recorder
        self._budget = budget
        self._clock_zero: float | None = None
        self._measured: _MeasuredCost | None = None
        self._has_fixed_lengths = budget.is_timed and not budget_is_deadline
        """Whether a trial is known beforehand to take its budget."""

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
        """Whether one more of the shortest trials would stay within both limits."""
        history = self._recorder.history
        begun = history.finished + history.counts[State.RUNNING]
        return begun < self.limits.trials and self.has_time_for(self._budget.short_rung)

    def has_time_for(self, budget: float | None) -> bool:
        """Whether a trial of that budget may begin now. Its overhead may pass the limit."""
        return math.isinf(self.limits.seconds) or self.elapsed + self._least_seconds(budget) <= self.limits.seconds

    def is_too_late_for_the_final_budget(self) -> bool:
        """Whether a ladder has only time for shorter trials, with their overhead."""
        final = self._budget.final_rung
        if not (self._budget.is_ladder and final):
            return False
        return self.cost().seconds_for(final) > self._seconds_to_plan()

    def is_out_of_time(self) -> bool:
        """Whether the time limit ends the search now."""
        if self.has_time_for(self._budget.short_rung):
            return False
        if not self._recorder.history.counts[State.RUNNING]:
            return True
        # A running trial that keeps to a time was begun because it fits. Any other may take long, so it is cut off.
        keeps_to_a_time = self._has_fixed_lengths or (self._budget.is_ladder and self._budget.is_timed)
        return not keeps_to_a_time and self.elapsed > self.limits.seconds

    def cost(self) -> Cost:
        """What a trial takes. It is asked for many times a turn, and changes only with a result or the conditions."""
        history = self._recorder.history
        known = self._measured
        if known is None or known.history is not history or known.finished != history.finished:
            cost = measured_cost(history, self._budget.is_timed)
            known = self._measured = _MeasuredCost(cost=cost, history=history, finished=history.finished)
        return known.cost

    def time_left(self, workers: int, queued: Iterable[Trial], cost: Cost) -> TimeLeft:
        """The time that a ladder has yet to share out."""
        seconds = self._seconds_to_plan()
        if math.isinf(seconds):
            return TimeLeft(in_all=math.inf, longest=math.inf)
        free_in = self._running_seconds_left(cost)
        free_in += [0.0] * (max(1, workers) - len(free_in))
        heapq.heapify(free_in)
        for trial in queued:
            heapq.heapreplace(free_in, free_in[0] + cost.seconds_for(trial.budget or 0))
        left = [max(0.0, seconds - busy) for busy in free_in]
        return TimeLeft(in_all=sum(left), longest=max(left))

    def is_worth_proposing_ahead(self, workers: int) -> bool:
        """Whether to propose the next trial before a worker is free for it."""
        if workers == 1 and not self._budget.is_timed:
            return False  # so that the search repeats exactly
        if self._budget.is_ladder:
            return self._is_a_short_trial_about_to_end()
        length = self._typical_trial_seconds()
        next_trial_ends = self.elapsed + 2 * length  # it begins when a running one has ended
        return 0 < length < SHORT_TRIAL_SECONDS and next_trial_ends < self.limits.seconds

    def horizon(self, workers: int) -> float:
        """How many trials the search will have at its limit, so that some can be kept for a closing verdict.

        It errs on the low side, as a test that the limit cuts off proves nothing. A ladder shares out time, and
        has no use for it.
        """
        if self._budget.is_ladder:
            return self.limits.trials
        length = self._closing_trial_seconds() * SLOWDOWN
        if math.isinf(self.limits.seconds) or length <= 0:
            return self.limits.trials
        history = self._recorder.history
        seconds_left = self._seconds_to_plan()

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
        lengths = [_median_length(reversed(history.final_trials(side.id))) for side in sides]
        return max(self._typical_trial_seconds(), fmean(lengths or [0]))

    def _seconds_to_plan(self) -> float:
        return self.limits.seconds - self.elapsed - SPARE_SECONDS

    def _least_seconds(self, budget: float | None) -> float:
        """How long a trial of that budget takes without its overhead, or 0 if that is not known beforehand."""
        if budget is None:
            return 0.0
        if self._has_fixed_lengths:
            return budget
        return self.cost().seconds_per_unit * budget if self._budget.is_ladder else 0.0

    def _running_seconds_left(self, cost: Cost) -> list[float]:
        """For how much longer each running trial of a ladder is expected to run."""
        now = time.time()
        running = self._recorder.history.trials_in(State.RUNNING)
        return [max(0.0, (trial.started or now) + cost.seconds_for(trial.budget or 0) - now) for trial in running]

    def _is_a_short_trial_about_to_end(self) -> bool:
        """A proposal that waited for a long trial would miss the very result that should decide what comes next."""
        short = self._budget.short_rung or 0
        if not 0 < self.cost().seconds_for(short) < SHORT_TRIAL_SECONDS:
            return False
        return any(trial.budget == short for trial in self._recorder.history.trials_in(State.RUNNING))

    def _typical_trial_seconds(self) -> float:
        history = self._recorder.history
        alike = (trial for trial in reversed(history.trials.values()) if history.is_final(trial.budget))
        return _median_length(alike) or self._least_seconds(self._budget.final_rung)


def _median_length(newest_first: Iterable[Trial]) -> float:
    """The median length of the latest trials that have run to their end, or 0 if none has."""
    whole = (trial for trial in newest_first if not trial.pruned)
    lengths = (trial.ended - trial.started for trial in whole if trial.ended and trial.started)
    latest = list(islice(lengths, PACE_TRIALS))
    return median(latest) if latest else 0.0
