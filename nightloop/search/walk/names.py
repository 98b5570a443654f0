"""Everything in a setting that the walk can edit, by the name that loop.yaml's `search.locks` uses for it.

A field's name is `OWNER.KEY`, as in `attention.n_heads`. Its owner is a mechanism, a slot or a part of the frame.
"""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from nightloop.config.fields import BadKeyError
from nightloop.config.recipe import Recipe
from nightloop.config.yaml_file import Key
from nightloop.errors import suggest
from nightloop.models.fields import REQUIRED, Choice, Field, Fields, Flag, Integer
from nightloop.models.specs import MECHANISMS, OPERATIONS, mechanisms_in
from nightloop.models.specs.frame import CACHE_SHARES, EXTRAS, LAYER_LOOP, LM_HEAD, MAX_ITEMS, NORM, ROOT, WEIGHT_SHARES
from nightloop.models.specs.residuals import RESIDUAL_TYPE, RESIDUALS

SLOTS = ("A", "M", "cell", "operation")
"""The places that a mechanism can fill: in a layer (A and M), in a time loop, or alone in `forward`."""
WRITTEN_AS = {"repeats": "execution", "cells": "body"}
"""The JSON keys of the fields that exist only for the walk."""
_WALKS_KEYS = {written: key for key, written in WRITTEN_AS.items()}
_BODY_SLOTS = {"layer_loop": ("A", "M"), "time_loop": ("cell",)}


def _slot_fields(slot: str) -> Fields:
    """What can be edited of a slot, whichever mechanism fills it: that mechanism's type, and its norm."""
    types = [name for name, spec in MECHANISMS.items() if spec.slot == slot]
    # An MLP in an Elman cell's place would leave a model that reads one token.
    untried = tuple(name for name in mechanisms_in(slot) if name not in types)
    if slot == "M":
        types.append("none")
    norm = NORM
    if slot == "cell":
        norm = Choice(NORM.doc, default="none", domain=("none", *NORM.domain))
    elif slot == "operation":
        norm = Choice(NORM.doc, default="none", domain=("none",))
    return {"type": Choice("the mechanism", domain=tuple(types), untried=untried), "norm": norm}


OWNERS: Mapping[str, Fields] = {
    "root": {**ROOT, "norm": NORM},
    "forward": {"loops": Integer("the operations before the head", high=7, domain=(1, 2, 3))},
    "layer_loop": {
        **LAYER_LOOP,
        "residual": RESIDUAL_TYPE,
        "repeats": Integer("the extra runs in `execution`", low=0, high=64, domain=(0, 1, 2, 3, 4)),
        **dict.fromkeys(("over-encoding", *EXTRAS), Flag("whether there is any")),
    },
    "time_loop": {"cells": Integer("the length of its body", high=MAX_ITEMS, domain=(1, 2, 3))},
    **{slot: _slot_fields(slot) for slot in SLOTS},
    **{name: spec.fields for name, spec in (MECHANISMS | RESIDUALS).items()},
    "lm_head": LM_HEAD,
}
"""Each owner's fields. Some, such as `forward.loops`, exist only for the walk, and are not keys of a setting."""


def _fields_with_domains() -> dict[str, Field]:
    found: dict[str, Field] = {}
    for owner, fields in OWNERS.items():
        found |= {f"{owner}.{key}": field for key, field in fields.items() if field.domain}
    return found


FIELDS = _fields_with_domains()
"""The fields that list values for the walk to try."""
_SIZE_KEYS = ("d_model", "iteration", "cells", "hidden_dim", "head_dim", "expand", "n_experts")
SIZES = tuple(name for name in FIELDS if name.rpartition(".")[2] in _SIZE_KEYS)
"""The fields that do most to decide how large a model is."""
STRUCTURES = (
    *(f"{slot}.override" for slot in SLOTS if slot != "operation"),
    *(f"share.{resource}" for resource in (*WEIGHT_SHARES.values(), *CACHE_SHARES)),
    "layer_loop.repeat_untie",
    "over-encoding.layers",
)
"""The names whose values are layers and matrices of the setting at hand. They can be fixed, but take no list."""
PARAMETERS = tuple(Recipe().params)
"""The recipe's parameters. The walk leaves these alone unless they are given a domain."""
NAMES = (*FIELDS, *STRUCTURES, *PARAMETERS)


def listed_default(field: Field) -> Any:
    """The field's default as its domain lists it. That is None if it depends on other fields, or if there is none."""
    if callable(field.default) or field.default is REQUIRED:
        return None
    return field.default


def names_matching(written: str, key: Key, known: Sequence[str]) -> list[str]:
    """The known names that a name or a pattern in loop.yaml means, in any letter case. `root.` may be left out.

    A path in a setting's JSON, as `setting show` prints it, means the names that can edit such a place.
    """
    pattern = written.lower()
    found = [
        name for name in known if fnmatchcase(name.lower(), pattern) or fnmatchcase(name.lower(), f"root.{pattern}")
    ]
    found = found or [name for name in _names_at(pattern) if name in known]
    if found:
        return found

    with_an_owner = [name for name in known if name.lower().endswith(f".{pattern}")]
    if with_an_owner:
        advice = f"Write {' or '.join(with_an_owner)}."
    else:
        advice = suggest(written, (name.removeprefix("root.") for name in known))
    raise BadKeyError(key, f"{written[:80]!r} names nothing that the walk edits. {advice}")


def _names_at(path: str) -> list[str]:
    """The names that may edit the place at this path, whatever stands there. They apply in every loop and layer."""
    if path == "forward":
        return ["forward.loops"]
    in_forward = re.fullmatch(r"forward\[\d+\]\.([\w-]+)\.(.+)", path)
    if in_forward is None:
        return []
    kind, rest = in_forward.groups()
    slots = _BODY_SLOTS.get(kind, ())
    if rest == "body":
        overrides = [f"{slot}.override" for slot in slots]
        return [*overrides, f"{kind}.cells"]
    if in_body := re.fullmatch(r"body\[(\d+)\]\.(\w+)", rest):
        position, key = in_body.groups()
        if position == "0":  # a body begins with its first slot's item
            slots = slots[:1]
        return [f"{owner}.{key}" for owner in (*slots, *mechanisms_in(*slots))]
    if kind in OPERATIONS:
        return [f"{kind}.{rest}", f"operation.{rest}"]
    if rest.startswith("residual."):
        return [f"{residual}.{rest.removeprefix('residual.')}" for residual in RESIDUALS]
    if kind == "layer_loop" and "." in rest:  # within `share`, `over-encoding` or an extra
        return [rest]
    return [f"{kind}.{_WALKS_KEYS.get(rest, rest)}"]
