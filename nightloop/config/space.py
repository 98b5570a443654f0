"""The `space` of loop.yaml: the values that each parameter may take."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeGuard

from nightloop.config.recipe import Q_RECIPE, Params, Value

GRID_POINTS = 5
"""How many values a grid takes of a range that has no even steps."""
WALK_POINTS = 17
"""How many values the walk takes of a range, at most."""
READABLE_DIGITS = 3
ROUNDING_DIGITS = 9
"""Beyond this many digits of a step, a difference is only the error of rounding."""


def is_number(value: Value) -> TypeGuard[float]:
    """Says whether a value is an int or a float. A boolean is neither."""
    return isinstance(value, int | float) and not isinstance(value, bool)


def value_key(value: Value) -> str:
    """Returns a text that tells values apart. Python holds 1, 1.0 and True equal, and a program may not."""
    return json.dumps(value, sort_keys=True)


def same_value(first: Value, second: Value) -> bool:
    """Says whether a program would get the same value."""
    return first == second and value_key(first) == value_key(second)


def is_among(value: Value, values: Iterable[Value]) -> bool:
    return any(same_value(value, other) for other in values)


@dataclass(frozen=True)
class _Conditional:
    """A parameter that may exist for only some values of others."""

    when: Mapping[str, Sequence[Value]] = field(default_factory=dict, kw_only=True)
    """The parameter exists only where each of these earlier ones has one of the listed values."""

    def applies(self, params: Params) -> bool:
        """Says whether the parameter exists beside those."""
        return all(name in params and is_among(params[name], values) for name, values in self.when.items())


@dataclass(frozen=True)
class Range(_Conditional):
    """The numbers between two bounds. They are whole if the bounds and the step are ints."""

    low: float
    high: float
    log: bool = False
    step: float | None = None
    start: float | None = None

    @property
    def whole(self) -> bool:
        return all(isinstance(number, int) for number in (self.low, self.high, self.step or 1))

    @property
    def first(self) -> Value:
        """The value that a search starts with."""
        return self.at(0.5) if self.start is None else self.nearest(self.start)

    @property
    def size(self) -> int:
        """How many values a grid takes: every one of an even range that has steps, or else a few."""
        return self.step_count + 1 if self.has_even_steps else GRID_POINTS

    def point(self, index: int) -> Value:
        """Returns one of a grid's values."""
        if self.has_even_steps:
            return self._after_steps(index)
        return self.at(index / (GRID_POINTS - 1))

    @property
    def domain(self) -> tuple[Value, ...]:
        """The values that the walk takes, as it needs a finite number."""
        values = (self.at(index / (WALK_POINTS - 1)) for index in range(WALK_POINTS))
        return tuple(dict.fromkeys(values))

    def at(self, share: float) -> Value:
        """Returns the value that lies this far along, from 0 to 1."""
        if self.has_even_steps:
            return self._after_steps(int(share * self.size))
        if self.log:
            return self.readable(self.low * (self.high / self.low) ** share)
        return self.readable(self.low + share * (self.high - self.low))

    def readable(self, value: float, digits: int = READABLE_DIGITS) -> Value:
        """Returns the nearest value with no more digits than tell 10**digits parts of the range apart."""
        if self.stride:
            return self.nearest(value)
        if self.high > self.low:  # a narrow range far from 0 needs more
            relative_width = (self.high - self.low) / max(abs(self.low), abs(self.high))
            digits += max(0, int(-math.log10(relative_width)))
        return self.nearest(float(f"{value:.{digits}g}"))

    def nearest(self, value: Value) -> Value:
        """Returns the nearest value that the range has."""
        if not is_number(value):
            return self.first
        inside = min(max(value, self.low), self.high)
        if not self.stride:
            return float(inside)
        return self._after_steps(round((inside - self.low) / self.stride))

    @property
    def stride(self) -> float:
        """The distance between two neighbouring values, or 0 if the range is continuous."""
        if self.step:
            return self.step
        return 1 if self.whole else 0

    @property
    def has_even_steps(self) -> bool:
        return bool(self.stride) and not self.log

    @property
    def step_count(self) -> int:
        return int((self.high - self.low) / self.stride + 10**-ROUNDING_DIGITS)

    def _after_steps(self, steps: int) -> Value:
        value = self.low + min(steps, self.step_count) * self.stride
        if self.whole:
            return value
        decimals = ROUNDING_DIGITS - int(math.log10(self.stride))
        return round(value, decimals) + 0.0  # the sum turns -0.0 into 0.0


@dataclass(frozen=True)
class Choices(_Conditional):
    """A list of values, with the same methods as a range."""

    domain: tuple[Value, ...]

    @property
    def first(self) -> Value:
        return self.domain[0]

    @property
    def size(self) -> int:
        return len(self.domain)

    def point(self, index: int) -> Value:
        return self.domain[index]

    def at(self, share: float) -> Value:
        return self.domain[min(self.size - 1, int(share * self.size))]

    def index(self, value: Value) -> int:
        """Returns the index of the choice that is this very value, or else of one that equals it."""
        exact = (index for index, choice in enumerate(self.domain) if same_value(choice, value))
        return next(exact, self.domain.index(value))

    def nearest(self, value: Value) -> Value:
        if value in self.domain:
            return self.domain[self.index(value)]
        numbers = list(filter(is_number, self.domain)) if is_number(value) else []
        return min(numbers, key=lambda choice: abs(choice - value), default=self.first)


Space = Mapping[str, Range | Choices]

DEFAULT_SPACE: Space = {
    "train.lr": Range(2e-3, 2.5e-2, log=True),
    "train.embedding_lr": Range(4e-3, 6e-2, log=True),
    "train.batch": Choices((1, 2, 4, 8)),
    "train.momentum": Range(0.5, 0.95),
}
DEFAULT_RECIPE: Params = Q_RECIPE


def within(space: Space, wanted: Params, usual: Params = DEFAULT_RECIPE) -> dict[str, Value]:
    """Returns the point of the space nearest to `wanted`. `usual` has the parameters that exist without a space."""
    params = {name: wanted.get(name, value) for name, value in usual.items()}
    for name, dimension in space.items():
        if dimension.applies(params):
            fallback = usual.get(name, dimension.first)
            params[name] = dimension.nearest(wanted.get(name, fallback))
    return params


def starting_params(space: Space, usual: Params = DEFAULT_RECIPE) -> dict[str, Value]:
    """Returns the parameters of a search's first trial."""
    stated = {}
    for name, dimension in space.items():
        if isinstance(dimension, Range) and dimension.start is not None:
            stated[name] = dimension.start
    return within(space, stated, usual)
