"""The `space` of loop.yaml: the values that each training parameter may take."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from nightloop.errors import suggest
from nightloop.runs.recipe import PREFIX, Recipe, Value
from nightloop.runs.schema import BadKeyError, Real, Section, explain
from nightloop.runs.yaml_file import Key

GRID_POINTS = 5


@dataclass(frozen=True)
class Range:
    """Whole numbers if the bounds are ints."""

    low: float
    high: float
    log: bool = False

    @property
    def whole(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)

    @property
    def points(self) -> Sequence[Value]:
        """What a grid tries: every whole number, or else a few values from bound to bound."""
        if self.whole and not self.log:
            return range(int(self.low), int(self.high) + 1)
        return list(dict.fromkeys(self.at(index / (GRID_POINTS - 1)) for index in range(GRID_POINTS)))

    def at(self, share: float) -> Value:
        """The value that far along, from 0 to 1."""
        if self.whole and not self.log:
            return min(int(self.high), int(self.low) + int(share * (self.high - self.low + 1)))
        value = self.low * (self.high / self.low) ** share if self.log else self.low + share * (self.high - self.low)
        return self.readable(value)

    def readable(self, value: float) -> Value:
        """With no more digits than tell a thousandth of the range apart."""
        if self.whole:
            return self.nearest(round(value))
        span = (self.high - self.low) / max(abs(self.low), abs(self.high)) if self.high > self.low else 1
        return self.nearest(float(f"{value:.{3 + max(0, int(-math.log10(span)))}g}"))

    def nearest(self, value: Value) -> Value:
        assert not isinstance(value, str)
        return min(max(value, self.low), self.high)


@dataclass(frozen=True)
class Choices:
    values: tuple[Value, ...]

    @property
    def points(self) -> Sequence[Value]:
        return self.values

    def at(self, share: float) -> Value:
        return self.values[min(len(self.values) - 1, int(share * len(self.values)))]

    def nearest(self, value: Value) -> Value:
        if isinstance(value, str):
            return value if value in self.values else self.values[0]
        return min(self.values, key=lambda choice: abs(float(choice) - value))


Space = Mapping[str, Range | Choices]

DEFAULT_SPACE: Space = {
    "train.lr": Range(2e-3, 2.5e-2, log=True),
    "train.embedding_lr": Range(4e-3, 6e-2, log=True),
    "train.batch": Choices((1, 2, 4, 8)),
    "train.momentum": Range(0.5, 0.95),
}


def starting_params(space: Space) -> dict[str, Value]:
    """The default recipe, moved into the space where it lies outside."""
    return {name: space[name].nearest(value) if name in space else value for name, value in Recipe().params.items()}


class _Bounds(Section):
    low: Real
    high: Real
    log: bool = False


def read_space(written: object) -> Space:
    if not isinstance(written, dict):
        raise ValueError("not a mapping. Write lines such as `train.lr: {low: 1e-4, high: 1e-2, log: true}`")
    space: dict[str, Range | Choices] = {}
    known = Recipe().params
    for key, name, entry in _entries(written):
        if name not in known:
            raise BadKeyError(key, f"unknown parameter. {suggest(PREFIX + name.removeprefix(PREFIX), known)}")
        if name in space:
            raise BadKeyError(key, "set twice. Remove one of the two")
        try:
            space[name] = _read_dimension(name, entry, key)
        except ValidationError as invalid:
            inner, message = explain(invalid)
            raise BadKeyError((*key, *inner), message) from None
    return space


def _entries(written: dict[str, Any]) -> Iterator[tuple[Key, str, object]]:
    for name, entry in written.items():
        if f"{name}." == PREFIX and isinstance(entry, dict):
            yield from (((name, inner), PREFIX + inner, value) for inner, value in entry.items())
        else:
            yield (name,), name, entry


def _read_dimension(name: str, entry: object, key: Key) -> Range | Choices:
    def legal(value: Any) -> Any:
        try:
            return Recipe.from_params({name: value}).params[name]
        except ValidationError as invalid:
            raise BadKeyError(key, explain(invalid)[1]) from None

    if not isinstance(entry, dict):
        values = entry if isinstance(entry, list) else [entry]
        if not values or None in values:
            raise BadKeyError(key, "a value is missing. Write one value, a list of them, or {low: ..., high: ...}")
        return Choices(tuple(dict.fromkeys(map(legal, values))))
    bounds = _Bounds.model_validate(entry)
    if bounds.low > bounds.high:
        raise BadKeyError(key, f"low, {bounds.low:g}, is above high, {bounds.high:g}. Swap them")
    if bounds.log and bounds.low <= 0:
        raise BadKeyError(key, "a log range cannot reach 0. Raise low, or remove log")
    return Range(legal(bounds.low), legal(bounds.high), bounds.log)
