"""The night's accounts at one turn: what each rung has had, and how many final trials are left."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

from nightloop.runs.ledger.records import CONFIRMING, State, Trial
from nightloop.search.ladder.plan import LEAST_RESERVED, Plan
from nightloop.search.proposal import Situation
from nightloop.search.verdicts.accounts import latest_trials

REMEMBERED = 48
"""Shares are taken of the latest trials that together took as long as so many final ones."""
SLOWDOWN = 1.02
"""Final trials are planned as if they took longer by this factor, as a test that is cut off proves nothing."""


class Night:
    """A ladder's plan, and how far it has got. Time is counted in the seconds of one worker."""

    def __init__(self, situation: Situation) -> None:
        self._situation = situation
        self._trials_left = situation.horizon - len(situation.history.trials)
        self._has_time_limit = math.isfinite(situation.seconds_left) and situation.seconds_per_unit > 0
        self.plan = Plan(
            budget=situation.config.budget,
            seconds=self._seconds_in_all(),
            trials=situation.horizon,
            workers=situation.workers,
            cost=self.cost,
            in_use=situation.history.rungs,
        )
        self.rungs = self.plan.rungs
        self.short = self.rungs[0]
        self.final = self.rungs[-1]

    def cost(self, rung: float) -> float:
        """What a trial at that rung takes. Without a time limit no clock is read, so that the search repeats."""
        return self._situation.seconds_for(rung) if self._has_time_limit else rung

    def _seconds_in_all(self) -> float:
        if not self._has_time_limit:
            return math.inf
        counts = Counter(trial.budget or 0 for trial in self._situation.history.trials.values())
        return self._situation.seconds_left + sum(count * self.cost(rung) for rung, count in counts.items())

    @cached_property
    def latest(self) -> list[Trial]:
        """The trials of which shares are taken, newest first."""
        return list(latest_trials(self._situation.history, REMEMBERED))

    @cached_property
    def spent(self) -> dict[float, float]:
        """The time that each rung has had lately, reruns aside."""
        counts = Counter(trial.budget for trial in self.latest if trial.proposer not in CONFIRMING)
        return {rung: counts[rung] * self.cost(rung) for rung in self.rungs}

    @property
    def rerun_share(self) -> float:
        """The share of the latest time that went to reruns."""
        reruns = sum(self.cost(trial.budget or self.short) for trial in self.latest if trial.proposer in CONFIRMING)
        return reruns / (reruns + sum(self.spent.values())) if reruns else 0.0

    def finals_left(self, after: Sequence[float] = ()) -> float:
        """How many final trials can still begin and end, if the workers first spend the time of these trials."""
        situation = self._situation
        trials = self._trials_left - len(after)
        if not self._has_time_limit:
            return trials
        costs = [self.cost(rung) for rung in after]
        delay = max([sum(costs) / situation.workers, *costs])
        others = situation.workers - 1
        each_other = (situation.seconds_left - situation.longest_seconds) / max(others, 1)
        return min(
            trials, self._finals_in(situation.longest_seconds - delay) + others * self._finals_in(each_other - delay)
        )

    def costs_a_final_trial(self, rung: float) -> bool:
        """Whether a trial at that rung would leave the free worker one final trial fewer."""
        if self._trials_left <= self.finals_left():
            return True
        seconds = self._situation.longest_seconds
        return self._finals_in(seconds - self.cost(rung)) < self._finals_in(seconds)

    def _finals_in(self, seconds: float) -> float:
        """How many fit one after the other. The last may end just in time."""
        final = self.cost(self.final)
        return max(0, 1 + (seconds - final) // (SLOWDOWN * final))

    def fits(self, rung: float) -> bool:
        """Whether a trial at that rung would end in time."""
        return self._situation.seconds_for(rung) <= self._situation.longest_seconds

    @cached_property
    def awaits_a_final_trial(self) -> bool:
        return any(trial.budget == self.final and self._will_end(trial) for trial in self.latest)

    def _will_end(self, trial: Trial) -> bool:
        """A trial that was put back in the queue stays there, if it no longer fits. A new one has had its time."""
        if trial.state is not State.QUEUED:
            return trial.state is State.RUNNING
        is_new = trial is self.latest[0] and not trial.machine_faults
        return is_new or self.fits(self.final)

    @cached_property
    def holds_tests(self) -> bool:
        """Whether the champion is to be tested. If not, the best of the final trials is crowned when time is up."""
        if self._situation.history.champion_verdict:
            return True
        return self.plan.holds_tests and self.finals_left() >= LEAST_RESERVED

    @cached_property
    def reserve(self) -> int:
        """How many final trials are kept for the closing."""
        history = self._situation.history
        champion = history.champion()
        if history.objective.exact or not self.holds_tests or (champion and history.repeats(champion.id)):
            return 0
        return self.plan.reserve

    @property
    def is_closing(self) -> bool:
        """Whether one more short trial would eat into the reserve."""
        return self.finals_left(after=[self.short]) < self.reserve
