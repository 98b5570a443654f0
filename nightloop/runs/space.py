"""The `space` of loop.yaml: the values that each training parameter may take."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from nightloop.errors import suggest
from nightloop.runs.recipe import PREFIX, Recipe, Value
from nightloop.runs.schema import BadKeyError, Real, Section, explain
from nightloop.runs.yaml_file import Key


@dataclass(frozen=True)
class Range:
    """Whole numbers if the bounds are ints."""

    low: float
    high: float
    log: bool = False

    def nearest(self, value: Value) -> Value:
        assert not isinstance(value, str)
        return min(max(value, self.low), self.high)


@dataclass(frozen=True)
class Choices:
    values: tuple[Value, ...]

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
