"""Parameters that someone sets by hand, as with `submit --set`, in place of the champion's."""

import json
from collections.abc import Iterable

import yaml
from pydantic import ValidationError

from nightloop.config.fields import explain
from nightloop.config.recipe import PREFIX, Params, Recipe, Value
from nightloop.config.space import Choices, Range, Space, is_among, is_number, value_key
from nightloop.config.yaml_file import typed
from nightloop.errors import InputError, suggest

LONGEST_VALUE = 2**16
_ROUNDING = 1e-9
"""A value that is this near to one of a range's, as a share of the range's width, differs only by rounding."""


def read_assignments(words: Iterable[str], option: str) -> dict[str, str]:
    """Split the `NAME=VALUE`s of an option. The values stay text: only the space can tell what they mean."""
    assigned: dict[str, str] = {}
    for word in words:
        name, equals, text = (part.strip() for part in word.partition("="))
        if not (name and equals):
            raise InputError(f"{option} {word[:80]}: write NAME=VALUE.")
        if name in assigned:
            raise InputError(f"{option} {name[:80]} is given twice. Remove one of the two.")
        assigned[name] = text
    return assigned


def checked_overrides(given: Params, space: Space, usual: Params, base: Params) -> dict[str, Value]:
    """Return the parameters that were given, under their full names and as a trial would get them.

    `usual` has those that exist without a space, and `base` those that they are to replace. A parameter that exists
    for only some values of another brings that one's value along, so that it exists whoever becomes champion.
    """
    overrides: dict[str, Value] = {}
    for spelled, written in given.items():
        name = _full_name(spelled, known=[*usual, *space])
        if name in overrides:
            raise InputError(f"{name} is set twice. Remove one of the two.")
        try:
            overrides[name] = _checked_value(name, written, space, usual)
        except ValueError as error:
            raise InputError(f"{name}: {error}.") from None

    params = overridden(space, base, overrides)
    for name in reversed([*space]):  # a condition names only earlier parameters
        if name not in overrides:
            continue
        for parent, values in space[name].when.items():
            if parent not in params or not is_among(params[parent], values):
                choices = " or ".join(map(str, values))
                raise InputError(f"{name} exists only where {parent} is {choices}. Set that too.")
            overrides[parent] = params[parent]
    return overrides


def overridden(space: Space, base: Params, overrides: Params) -> dict[str, Value]:
    """Return `base` with those values in place of its own, and with just the parameters that exist beside them.

    One that `base` lacks, as the space has gained it or a condition has come true, gets its first value.
    """
    params = {**base, **overrides}
    changed = set(overrides)
    for name, dimension in space.items():
        if dimension.applies(params):
            params.setdefault(name, dimension.first)
        elif not changed.isdisjoint(dimension.when):
            params.pop(name, None)
            changed.add(name)
    return params


def value_in(dimension: Range | Choices, written: Value) -> Value:
    """Return the dimension's own spelling of a value, which may be given as text. Raises ValueError if it has none."""
    readings = [read_value(written), written]
    if isinstance(dimension, Range):
        return _number_in(dimension, readings[0])
    for is_match in (_is_same, _is_alike):
        for reading in readings:
            for choice in dimension.domain:
                if is_match(reading, choice):
                    return choice
    choices = ", ".join(map(value_key, dimension.domain))
    raise ValueError(f"{_shown(written)} is not among its values. Use one of {choices[:400]}, or add it to `space`")


def _full_name(spelled: str, known: list[str]) -> str:
    for name in (spelled, PREFIX + spelled):
        if name in known:
            return name
    if not known:
        raise InputError(f"There is no parameter {spelled[:80]}, as this search has no `space`. Add one to loop.yaml.")
    raise InputError(f"There is no parameter {spelled[:80]}. {suggest(spelled, dict.fromkeys(known))}")


def _checked_value(name: str, written: Value, space: Space, usual: Params) -> Value:
    if name not in usual:
        return value_in(space[name], written)
    try:  # the recipe has limits of its own, and `space` only says where the proposers look
        return Recipe.from_params({name: written}).params[name]
    except ValidationError as invalid:
        _, message = explain(invalid)
        raise ValueError(message.removesuffix(".")) from None


def _number_in(dimension: Range, value: Value) -> Value:
    if not is_number(value) or value != value:
        raise ValueError(f"{_shown(value)} is not a number. Write one")
    rounding = _ROUNDING * min(dimension.high - dimension.low, abs(value))
    if not dimension.low - rounding <= value <= dimension.high + rounding:
        raise ValueError(
            f"{_shown(value)} is not between {dimension.low:g} and {dimension.high:g}. Widen `space` first"
        )
    nearest = dimension.nearest(value)
    if abs(nearest - value) > rounding:
        raise ValueError(f"{_shown(value)} is not among its steps. The nearest is {nearest}")
    return nearest


def read_value(text: Value) -> Value:
    """Return the number, list or other value that a text spells, as it would in `space`. Any other is left as it is."""
    if not isinstance(text, str):
        return text
    if text[:1] not in ("[", "(", "{", '"', "'") or len(text) > LONGEST_VALUE:
        return None if text == "None" else typed(text)
    if text.startswith("(") and text.endswith(")"):  # Python's spelling of a tuple
        text = f"[{text[1:-1]}]"
    try:
        if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)):  # a few can stand for billions
            return text
        read = yaml.load(text, Loader=yaml.BaseLoader)
        return read if isinstance(read, str) else typed(read)
    except (yaml.YAMLError, RecursionError):
        return text


def _is_same(value: Value, choice: Value) -> bool:
    return is_among(value, [choice])


def _is_alike(value: Value, choice: Value) -> bool:
    """Say whether they differ only as 1 does from 1.0, or in letter case."""
    if isinstance(value, str) and isinstance(choice, str):
        return value.casefold() == choice.casefold()
    return value == choice and isinstance(value, bool) == isinstance(choice, bool)


def _shown(value: Value) -> str:
    return json.dumps(value, default=repr)[:80]
