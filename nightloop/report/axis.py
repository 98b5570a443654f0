"""The numbered axis on which a table of the page draws its scores and their intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Protocol

from matplotlib.ticker import MaxNLocator

from nightloop.config.objective import Objective
from nightloop.rounding import Interval, format_tick
from nightloop.runs.views.leaderboard import Row
from nightloop.runs.views.scores import has_rank

MOST_TICKS = 4
MARGIN = 0.08
"""The room at each end, as a share of the range."""
WIDEST_RANGE = 10
"""In widths of the first row's interval. Scores beyond that are left off the axis, so that the interval shows."""


@dataclass(frozen=True)
class Axis:
    """A range of scores, from left to right."""

    low: float
    high: float

    @classmethod
    def around(cls, values: Sequence[float]) -> "Axis":
        low = min(values, default=0)
        high = max(values, default=0)
        # When all the values are equal, or all are zero, the axis still needs a length.
        margin = MARGIN * (high - low) or MARGIN * abs(low) or 1
        return cls(low - margin, high + margin)

    def holds(self, value: float) -> bool:
        return self.low <= value <= self.high

    def percent(self, value: float) -> float:
        """How far from the left a value is drawn. One that is off the axis stands at its end."""
        share = (value - self.low) / (self.high - self.low)
        return round(100 * min(max(share, 0), 1), 2)

    @property
    def ticks(self) -> dict[str, float]:
        """Some round values within the range, each by its label."""
        locator = MaxNLocator(MOST_TICKS, steps=[1, 2, 5, 10], min_n_ticks=2)
        values = [float(value) for value in locator.tick_values(self.low, self.high) if self.holds(value)]
        step = values[1] - values[0] if len(values) > 1 else self.high - self.low
        return {format_tick(value, float(f"{step:.1g}")): value for value in values}


def leaderboard_axis(rows: Sequence[Row], objective: Objective) -> Axis:
    """Fit an axis to the ranked rows. It holds their better half, and as many more as leave an interval visible."""
    ranked = [row for row in rows if has_rank(row)]
    if not ranked:
        return Axis.around([])
    losses = [objective.loss(row.score) for row in ranked]
    worst = max(losses)
    widths = [row.interval[1] - row.interval[0] for row in ranked if row.interval]
    if widths and widths[0]:
        worst = max(median(losses), losses[0], min(losses) + WIDEST_RANGE * widths[0])

    values: list[float] = []
    for row, loss in zip(ranked, losses, strict=True):
        if loss > worst:
            continue
        values.append(row.score)
        # An interval over only two seeds is so wide that it would flatten the rest.
        if row.interval and row.seeds > 2:
            values += row.interval
    return Axis.around(values)


class Difference(Protocol):
    """A challenger's or an arm's score, less that of its rival."""

    @property
    def difference(self) -> float: ...

    @property
    def difference_interval(self) -> Interval | None: ...


def difference_axis(differences: Sequence[Difference]) -> Axis:
    """Fit an axis to some differences and their intervals, and to 0."""
    values = [0.0]
    for one in differences:
        values += one.difference_interval or [one.difference]
    return Axis.around(values)
