"""Everything that the walk can edit, by name, and the finite set of values that each may take."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from pydantic import ValidationError

from nightloop.errors import suggest
from nightloop.models.fields import REQUIRED, Choice, Field, Fields, Flag, Integer, SettingError
from nightloop.models.specs import MECHANISMS
from nightloop.models.specs.frame import CACHE_SHARES, LAYER_LOOP, LM_HEAD, MAX_ITEMS, NORM, ROOT, WEIGHT_SHARES
from nightloop.models.specs.residuals import RESIDUALS
from nightloop.models.wiring import RESIDUAL_TYPE
from nightloop.runs.recipe import Recipe
from nightloop.runs.schema import BadKeyError, explain
from nightloop.runs.yaml_file import Key

SLOTS = ("A", "M", "cell")
FIXED, FREE = "fixed", "free"


def _slot_fields(slot: str) -> Fields:
    types = [name for name, spec in MECHANISMS.items() if spec.slot == slot] + ["none"] * (slot == "M")
    norm = Choice(NORM.doc, default="none", domain=("none", *NORM.domain)) if slot == "cell" else NORM
    return {"type": Choice("the mechanism", domain=tuple(types)), "norm": norm}


OWNERS: Mapping[str, Fields] = {
    "root": {**ROOT, "norm": NORM},
    "forward": {"loops": Integer("the loops before the head", high=7, domain=(1, 2, 3))},
    "layer_loop": {
        **LAYER_LOOP,
        "residual": RESIDUAL_TYPE,
        "repeats": Integer("the extra runs in `execution`", low=0, high=64, domain=(0, 1, 2, 3, 4)),
        "over-encoding": Flag("whether there is any"),
    },
    "time_loop": {"cells": Integer("the length of its body", high=MAX_ITEMS, domain=(1, 2, 3))},
    **{slot: _slot_fields(slot) for slot in SLOTS},
    **{name: spec.fields for name, spec in (MECHANISMS | RESIDUALS).items()},
    "lm_head": LM_HEAD,
}
FIELDS = {f"{owner}.{key}": field for owner, own in OWNERS.items() for key, field in own.items() if field.domain}
STRUCTURES = (
    *(f"{slot}.override" for slot in SLOTS),
    *(f"share.{resource}" for resource in (*WEIGHT_SHARES.values(), *CACHE_SHARES)),
    "layer_loop.repeat_untie",
    "over-encoding.layers",
)
"""Their values are layers and matrices of the setting at hand. They can be fixed, but take no list."""
PARAMETERS = tuple(Recipe().params)
"""The walk leaves these alone unless they are given a domain."""


def names_matching(written: str, key: Key) -> list[str]:
    """A name or a pattern, in any letter case. `root.` may be left out."""
    known = [*FIELDS, *STRUCTURES, *PARAMETERS]
    patterns = (written.lower(), f"root.{written.lower()}")
    if found := [name for name in known if any(fnmatchcase(name.lower(), pattern) for pattern in patterns)]:
        return found
    near = [name for name in known if name.lower().endswith(f".{written.lower()}")]
    mend = f"Write {' or '.join(near)}." if near else suggest(written, (name.removeprefix("root.") for name in known))
    raise BadKeyError(key, f"{written[:80]!r} names nothing that the walk edits. {mend}")


@dataclass(frozen=True)
class Domains:
    values: Mapping[str, tuple[Any, ...]]
    """None stands for leaving the field out."""
    fixed: frozenset[str] = frozenset()

    def of(self, owner: str) -> dict[str, tuple[Any, ...]]:
        return {key: self.values.get(f"{owner}.{key}", (None,)) for key in OWNERS[owner]}

    def others(self, name: str, value: Any) -> list[Any]:
        return [] if name in self.fixed else [other for other in self.values.get(name, ()) if other != value]


def read_domains(written: Mapping[str, Any], held: Iterable[tuple[str, Any]]) -> Domains:
    """The fields' own domains, the user's in their place, and in each the values `held` by the start candidates.

    No move could lead back to a value outside its domain, so none could leave it either.
    """
    values, fixed = {name: field.domain for name, field in FIELDS.items()}, set()
    for pattern, entry in sorted(written.items(), key=lambda item: "*" not in item[0]):  # names outrank patterns
        key = ("search", "locks", "domains", pattern)
        for name in names_matching(pattern, key):
            if str(entry).lower() == FIXED:
                fixed.add(name)
                values[name] = ()
            elif str(entry).lower() == FREE and name not in PARAMETERS:
                fixed.discard(name)
                values[name] = FIELDS[name].domain if name in FIELDS else ()
            else:
                fixed.discard(name)
                values[name] = _read_values(name, entry, key)
    values = {name: own for name, own in values.items() if own or name in FIELDS}
    for name, value in held:
        if name in values and value not in values[name]:
            values[name] += (value,)
    for name in fixed & FIELDS.keys():
        values[name] = values[name] or (_usual(FIELDS[name]),)  # for a type that no start has
    return Domains(values, frozenset(fixed))


def _usual(field: Field) -> Any:
    if field.default is REQUIRED:
        return field.domain[len(field.domain) // 2]
    return None if callable(field.default) else field.default


def _read_values(name: str, entry: Any, key: Key) -> tuple[Any, ...]:
    if name in STRUCTURES:
        raise BadKeyError(key, f"{name} takes no list, as its values depend on the setting. Write {FIXED} or {FREE}")
    if isinstance(entry, dict) or entry in (None, []):
        raise BadKeyError(key, f"no values are listed. Write them as in [64, 128], or write {FIXED}")
    values = []
    for text in entry if isinstance(entry, list) else [entry]:
        try:
            value = _read_value(name, _typed(text))
        except SettingError as error:
            raise BadKeyError(key, str(error).partition(": ")[2]) from None
        except ValidationError as invalid:
            raise BadKeyError(key, explain(invalid)[1]) from None
        if value not in values:
            values.append(value)
    return tuple(values)


def _read_value(name: str, value: Any) -> Any:
    if name in PARAMETERS:
        return Recipe.from_params({name: value}).params[name]
    return None if value is None and callable(FIELDS[name].default) else FIELDS[name].read(value, name)


def _typed(text: Any) -> Any:
    """loop.yaml's numbers arrive as text."""
    if isinstance(text, list):
        return list(map(_typed, text))
    with suppress(ValueError, TypeError):
        return json.loads(text)
    return text
