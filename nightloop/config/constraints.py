"""`task.constraints`: the bounds within which a candidate's metrics have to lie."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from nightloop.config.fields import Real, Section

MOST_METRICS = 64
"""How many metrics one trial records."""
LONGEST_METRIC_NAME = 100
MOST_CONSTRAINTS = 16
NAMES_SUGGESTED = 6
SIZE_METRICS = ("parameters", "flops")
"""The metrics of a language model that are known from its setting alone."""
MEMORY_ENTRIES = "memory_entries"
"""The size of recall's memory, which counts towards a bound on a language model's parameters."""
ROUNDING = 1e-12
"""A mean may pass its bound by this share, as the mean of equal numbers can be rounded above them."""
_MULTIPLES = {"k": "e3", "K": "e3", "M": "e6", "B": "e9", "G": "e9", "T": "e12"}

MetricName = Annotated[str, Field(min_length=1, max_length=LONGEST_METRIC_NAME)]


@dataclass(frozen=True, kw_only=True)
class Constraint:
    """The bounds on one metric, which include their ends. The ledger stores these fields by their names."""

    metric: str
    min: float | None = None
    max: float | None = None

    @property
    def allowed(self) -> tuple[float, float]:
        """The lowest and the highest value that keep it."""
        low = -math.inf if self.min is None else self.min - ROUNDING * abs(self.min)
        high = math.inf if self.max is None else self.max + ROUNDING * abs(self.max)
        return low, high

    def is_kept_by(self, value: float | None) -> bool:
        """Whether the value is within the bounds. A metric that was not reported, which is None, keeps none."""
        low, high = self.allowed
        return value is not None and low <= value <= high

    def excess(self, value: float) -> float:
        """How far the value is beyond the nearer bound, in the metric's units. It is negative inside the bounds."""
        low, high = self.allowed
        return max(low - value, value - high)

    def breach(self, value: float | None) -> str | None:
        """How the value breaks the bounds, in words, if it does."""
        if self.is_kept_by(value):
            return None
        if value is None:
            return f"it reported no {self.metric}"
        rounded = float(f"{value:.4g}")
        if abs(value) < 1e4 and not self.is_kept_by(rounded):  # more digits only where it takes them to show the breach
            value = rounded
        if self.min is not None and value < self.min:
            return f"{self.metric} is {figure(value)}, under the minimum of {figure(self.min)}"
        assert self.max is not None
        return f"{self.metric} is {figure(value)}, over the maximum of {figure(self.max)}"

    def __str__(self) -> str:
        bounds = {"at least": self.min, "at most": self.max}
        words = [f"{word} {figure(bound)}" for word, bound in bounds.items() if bound is not None]
        return f"{self.metric} {' and '.join(words)}"


def first_breach(constraints: Iterable[Constraint], metrics: Mapping[str, float]) -> str | None:
    """How these metrics break the first constraint that they break, in words, if there is one."""
    breaches = (constraint.breach(metrics.get(constraint.metric)) for constraint in constraints)
    return next(filter(None, breaches), None)


def names_to_try(missing: str, reported: Iterable[str]) -> str:
    """What was reported in place of a metric, the most alike first, as the end of a sentence."""

    def likeness(name: str) -> float:
        return SequenceMatcher(None, missing.lower(), name.lower()).ratio()

    names = sorted(reported, key=likeness, reverse=True)[:NAMES_SUGGESTED]
    return f"there is {', '.join(f'`{name}`' for name in names)}" if names else "there is no number but the score"


def total_excess(constraints: Iterable[Constraint], metrics: Mapping[str, float]) -> float:
    """How far these metrics are beyond the constraints, in all. A metric that is missing adds nothing."""
    reported = (constraint for constraint in constraints if constraint.metric in metrics)
    return sum(max(constraint.excess(metrics[constraint.metric]), 0) for constraint in reported)


def figure(value: float) -> str:
    """A metric's value, for a sentence or a table."""
    return f"{value:,.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:,.6g}"


def _without_multiple(written: object) -> object:
    """Let `1.5M` stand for 1.5e6."""
    match = re.fullmatch(r"([\d.]+) ?([kKMBGT])", written) if isinstance(written, str) else None
    return match[1] + _MULTIPLES[match[2]] if match else written


Bound = Annotated[Real, BeforeValidator(_without_multiple)]


class Bounds(Section):
    """What stands under one metric's name in `task.constraints`."""

    min: Bound | None = None
    max: Bound | None = None

    @model_validator(mode="after")
    def _require_room(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("it has no bound. Write {max: NUMBER}, {min: NUMBER} or both")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("`min` is above `max`, so no candidate could keep it. Swap them")
        return self
