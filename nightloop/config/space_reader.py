"""Reading a `space` as it is written."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import ValidationError

from nightloop.config.fields import BadKeyError, Section, as_list, explain
from nightloop.config.recipe import PREFIX, Recipe, Value
from nightloop.config.space import Choices, Range, Space, is_number
from nightloop.config.yaml_file import Key, typed
from nightloop.errors import suggest

NAME = r"\w[\w/-]*(?:\.[\w/-]+)*"
"""The name of a command's parameter."""
LARGEST = 1e100
"""No bound of a range may be as large."""
MOST_STEPS = 1e15
_SIGNS_OF_A_DIMENSION = {"low", "high", "values", "min", "max", "choices"}


class _Bounds(Section):
    """A range as it is written."""

    low: Any
    high: Any
    log: bool = False
    step: Any = None
    start: Any = None


class _Listed(Section):
    """A list of values, in the long form that leaves room for `when`."""

    values: list[Any]


def read_recipe_space(written: object) -> Space:
    """Reads the space of an `lm` search, whose parameters are those of the recipe."""
    space: dict[str, Range | Choices] = {}
    known = Recipe().params
    for key, spelled, entry in _entries(written):
        name = spelled.lower()
        if name not in known:
            raise BadKeyError(key, f"unknown parameter. {suggest(PREFIX + name.removeprefix(PREFIX), known)}")
        if name in space:
            raise BadKeyError(key, "set twice. Remove one of the two")
        dimension = _dimension(entry, key, checked=partial(_as_in_a_recipe, name))
        if name == "train.batch" and isinstance(dimension, Range) and not dimension.whole:
            raise BadKeyError((*key, "step"), "a batch is a whole number. Write a whole step")
        space[name] = dimension
    return space


def _as_in_a_recipe(name: str, value: Value) -> Value:
    return Recipe.from_params({name: value}).params[name]


def read_command_space(written: object) -> Space:
    """Reads the space of a command, whose parameters are the user's own."""
    space: dict[str, Range | Choices] = {}
    for key, name, entry in _entries(written):
        if not re.fullmatch(NAME, name):
            raise BadKeyError(key, "not a parameter's name. Use letters, digits, _, - and dots, with no leading -")
        if name == "seed":
            raise BadKeyError(key, "a seed is no parameter: a search would keep the lucky one. Pass {seed} in task.run")
        if name in space:
            raise BadKeyError(key, f"{name} is set already. Remove one of the two")
        when = entry.pop("when", None) if isinstance(entry, dict) else None
        dimension = _dimension(entry, key, checked=_finite)
        space[name] = replace(dimension, when=_conditions(when, (*key, "when"), space))
    return space


def _entries(written: object, above: tuple[str, ...] = ()) -> Iterator[tuple[Key, str, Any]]:
    """Yields each parameter's key, its name and its entry. Nested names are joined by dots."""
    if not isinstance(written, dict):
        raise ValueError("not a mapping. Write lines such as `train.lr: {low: 1e-4, high: 1e-2, log: true}`")
    for name, entry in written.items():
        key = (*above, name)
        if not isinstance(entry, dict):
            yield key, ".".join(key), entry
        elif entry and _SIGNS_OF_A_DIMENSION.isdisjoint(map(str.lower, entry)):
            yield from _entries(entry, key)
        else:
            yield key, ".".join(key), {word.lower(): value for word, value in entry.items()}


def _dimension(entry: Any, key: Key, checked: Callable[[Value], Value]) -> Range | Choices:
    """Reads one parameter's entry. `checked` returns a value as it is to be used, or raises ValueError."""

    def read(text: Any) -> Value:
        try:
            return checked(typed(text))
        except ValidationError as invalid:
            _, message = explain(invalid)
            raise BadKeyError(key, message) from None
        except ValueError as error:
            raise BadKeyError(key, str(error)) from None

    try:
        if isinstance(entry, dict) and "values" not in entry:
            return _range(_Bounds.model_validate(entry), key, read)
        values = _Listed.model_validate(entry).values if isinstance(entry, dict) else entry
    except ValidationError as invalid:
        inner_key, message = explain(invalid)
        raise BadKeyError((*key, *inner_key), message) from None
    if values in ([], "", None):
        raise BadKeyError(key, "a value is missing. Write one value, a list of them, or {low: ..., high: ...}")
    distinct = {repr(value): value for value in map(read, as_list(values))}
    return Choices(tuple(distinct.values()))


def _range(bounds: _Bounds, key: Key, read: Callable[[Any], Value]) -> Range:
    numbers: dict[str, Any] = {}
    for word in ("low", "high", "start", "step"):
        text = getattr(bounds, word)
        if text is None:
            continue
        number = typed(text) if word == "step" else read(text)
        if not (is_number(number) and abs(number) < LARGEST):
            raise BadKeyError((*key, word), f"{str(number)[:40]!r} is not a number. Write one")
        numbers[word] = number
    found = Range(log=bounds.log, **numbers)
    if found.low > found.high:
        raise BadKeyError(key, f"low, {found.low:g}, is above high, {found.high:g}. Swap them")
    if found.log and found.low <= 0:
        raise BadKeyError(key, "a log range cannot reach 0. Raise low, or remove log")
    if found.step is not None and found.step <= (found.high - found.low) / MOST_STEPS:
        raise BadKeyError((*key, "step"), f"{found.step:g} is too small a step. Write one above 0")
    if found.start is not None and not found.low <= found.start <= found.high:
        raise BadKeyError((*key, "start"), f"{found.start:g} is not between low and high. Move it there")
    return found


def _finite(value: Value) -> Value:
    """Returns the value, unless some number in it has overflowed."""
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        raise ValueError("a number is too large. Put quotes around it to pass it as text") from None
    return value


def _conditions(written: Any, key: Key, earlier: Space) -> dict[str, list[Value]]:
    """Reads a `when`: the values that earlier parameters must have."""
    if not isinstance(written or {}, dict):
        raise BadKeyError(key, "not a mapping. Write it as {optimizer: sgd} or {optimizer: [sgd, rmsprop]}")
    conditions = {}
    for name, entry in (written or {}).items():
        parent = earlier.get(name)
        if not isinstance(parent, Choices):
            raise BadKeyError((*key, name), "no list of values above has this name. Define it first, by its full name")
        values = typed(as_list(entry))
        if not values or any(value not in parent.domain for value in values):
            raise BadKeyError((*key, name), f"it never takes that value. Use some of {list(parent.domain)}")
        conditions[name] = [parent.nearest(value) for value in values]  # 1 may be written for a list's 1.0
    return conditions
