"""What a night of some length affords: its rungs, their shares of the time, and the reserve for the closing verdict."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property

from nightloop.config.budget import Budget
from nightloop.search.verdicts.paired_test import MOST_RESERVED, SHORTEST_TEST

RUNG_FACTOR = 4
"""Each rung is about so many times the one below."""
MIDDLE_SHARE = 0.25
FINAL_SHARE = 0.35
"""The shares of the time, reruns aside, for all middle rungs together and for the final one."""
FEWEST_AT_A_RUNG = 3
"""A middle rung whose share affords fewer trials has nothing to choose among, and is left out."""
TRIALS_PER_FINAL = 3
"""Under a limit on trials, so many of them count as the time of one final trial."""
LEAST_RESERVED = SHORTEST_TEST + 1
RESERVED_SHARE = 0.3
"""The closing gets this share of the night, within its least and its most final trials."""
SHORTEST_NIGHT = 2 * LEAST_RESERVED
"""A night with the time of fewer final trials holds no test, which would take over half of it."""
FEWEST_ROUNDS = 5
"""Nor does one that is over, by the wall, in the time of fewer, however many workers it has."""


def full_ladder(budget: Budget) -> list[float]:
    """The rungs of a search that has all the time it wants, evenly spaced on a logarithmic scale."""
    short, final = budget.short_rung, budget.final_rung
    assert short and final
    steps = max(1, round(math.log(final / short, RUNG_FACTOR)))
    middle = [short * (final / short) ** (step / steps) for step in range(1, steps)]
    return [short, *(_rounded(rung, is_whole=short % 1 == 0) for rung in middle), final]


def _rounded(rung: float, is_whole: bool) -> float:
    """Three digits at most. Above a whole budget it is whole too, as a script may read it as a count of epochs."""
    three_digits = float(f"{rung:.3g}")
    return round(three_digits) if is_whole else three_digits


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A whole search's use of its limits, either of which may be infinite."""

    budget: Budget
    seconds: float
    """Summed over the workers."""
    trials: float
    workers: int
    cost: Callable[[float], float]
    """What a trial at a rung takes. Under a time limit that is in seconds."""
    in_use: Collection[float] = ()
    """The rungs that have trials already, and so are kept."""

    @cached_property
    def length(self) -> float:
        """The search's length, as a number of final trials."""
        return min(self.trials / TRIALS_PER_FINAL, self.seconds / self._final_cost)

    @cached_property
    def rungs(self) -> list[float]:
        """Shortest first. With little time, the dearest of the middle ones are left out."""
        short, *middle, final = full_ladder(self.budget)
        while middle and middle[-1] not in self.in_use and self._trials_at_the_highest(middle) < FEWEST_AT_A_RUNG:
            middle.pop()
        return [short, *middle, final]

    @property
    def holds_tests(self) -> bool:
        return self.length >= self._shortest_with_a_test

    @property
    def reserve(self) -> int:
        """How many final trials a closing test gets, if there is one."""
        by_share = int(min(MOST_RESERVED, max(LEAST_RESERVED, RESERVED_SHARE * self.length)))
        return max(by_share, self.round + 1)

    @property
    def round(self) -> int:
        """How many final trials pass while one does. A step that waits for the one before takes that many at least."""
        return self.workers if math.isfinite(self.seconds) else 1

    def share(self, rung: float) -> float:
        """A rung's share of the time that is not spent on reruns."""
        short, *middle, final = self.rungs
        if rung == final:
            return FINAL_SHARE
        if rung != short:
            return MIDDLE_SHARE / len(middle)
        return 1 - FINAL_SHARE - (MIDDLE_SHARE if middle else 0)

    def expected_trials(self) -> dict[float, int]:
        """About how many trials each rung of a limited search gets, reruns aside."""
        reserve = self.reserve if self.holds_tests else 0
        per_second = {rung: self.share(rung) / self.cost(rung) for rung in self.rungs}
        seconds = min(self.seconds - reserve * self._final_cost, (self.trials - reserve) / sum(per_second.values()))
        return {rung: max(1, round(seconds * rate)) for rung, rate in per_second.items()}

    def describe(self) -> str:
        """All of this, in a few sentences."""
        short, *middle, final = map(self.budget.describe, self.rungs)
        through = f" through {' and '.join(middle)}" if middle else ""
        ladder = f"Candidates climb from {short}{through} to {final}, the budget that the champion is for."
        if math.isinf(self.length):
            return ladder

        *lower, last = [f"{count:,} at {self.budget.describe(rung)}" for rung, count in self.expected_trials().items()]
        afforded = f"{ladder} The limit affords about this many trials: {', '.join(lower)} and {last}."
        if self.holds_tests:
            return f"{afforded} Up to {self.reserve} more at {final} are kept for the closing verdict."
        too_short_by = math.ceil(10 * self._shortest_with_a_test / self.length) / 10
        return (
            f"{afforded} That leaves no room for a test, so the best score at {final} will make the champion, "
            f"which may be luck. A test needs a limit {too_short_by:g} times as large."
        )

    @property
    def _shortest_with_a_test(self) -> int:
        return max(SHORTEST_NIGHT, FEWEST_ROUNDS * self.round)

    @property
    def _final_cost(self) -> float:
        assert self.budget.final_rung
        return self.cost(self.budget.final_rung)

    def _trials_at_the_highest(self, middle: list[float]) -> float:
        return self.length * self._final_cost * MIDDLE_SHARE / len(middle) / self.cost(middle[-1])
