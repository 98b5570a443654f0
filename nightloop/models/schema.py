"""Derives a JSON Schema for editors from the field definitions. Rules that span fields are left to `parse`."""

from collections.abc import Iterable
from typing import Any

from nightloop.models.fields import REQUIRED, Field, Fields
from nightloop.models.sharing import SLOT_OF
from nightloop.models.specs import MECHANISMS, OPERATIONS, mechanisms_in
from nightloop.models.specs.frame import EXTRAS, LAYER_LOOP, LM_HEAD, MAX_ITEMS, MAX_LAYERS, MAX_OPERATIONS, NORM, ROOT
from nightloop.models.specs.residuals import RESIDUALS

Schema = dict[str, Any]

_LAYER = {"type": "integer", "minimum": 1}
_SELECTOR = {"anyOf": [_LAYER, {"type": "string", "pattern": r"^array\( *\d+ *, *\d+ *(, *\d+ *)?\)$"}]}


def json_schema() -> Schema:
    cells = _list(_any_item(("cell",), {}), MAX_ITEMS)
    operations = {
        "layer_loop": _layer_loop(),
        "time_loop": _object({}, {"body": cells}, required=["body"]),
        "lm_head": _object(LM_HEAD, {}),
        **_keyed_items(OPERATIONS),
    }
    operation = _object({}, operations) | {"minProperties": 1, "maxProperties": 1}
    other_keys = {"forward": _list(operation, MAX_OPERATIONS), "$schema": {"type": "string"}}
    root = _object({**ROOT, "norm": NORM}, other_keys, required=["forward"])
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "A nightloop setting"} | root


def _layer_loop() -> Schema:
    layers = {"anyOf": [_SELECTOR, _list(_SELECTOR, 2 * MAX_LAYERS)]}
    residuals = [_object(spec.fields, {"type": {"const": name}}, required=["type"]) for name, spec in RESIDUALS.items()]
    other_keys = {
        "residual": {"anyOf": [{"enum": list(RESIDUALS)}, *residuals]},
        "share": _object({}, dict.fromkeys(SLOT_OF, _list(layers, MAX_LAYERS))),
        "execution": _list(_LAYER, MAX_LAYERS),
        "repeat_untie": _list({"type": "string"}, MAX_ITEMS),
        "over-encoding": _object(MECHANISMS["over-encoding"].fields, {"layers": layers}, required=["layers"]),
        "body": _list(_any_item(("A", "M"), {"layers": layers}), 2 * MAX_ITEMS),
        **_keyed_items(EXTRAS),
    }
    return _object({**LAYER_LOOP, "norm": NORM}, other_keys, required=["body"])


def _any_item(slots: tuple[str, ...], other_keys: Schema) -> Schema:
    """Describe an item of a body, which is any mechanism that fits one of these slots."""
    choices = []
    for name, spec in mechanisms_in(*slots).items():
        item = _object({**spec.fields, "norm": NORM}, {"type": {"const": name}} | other_keys, required=["type"])
        choices.append(item | {"description": spec.__doc__})
    return {"oneOf": choices}


def _keyed_items(names: Iterable[str]) -> dict[str, Schema]:
    """Describe the mechanisms that are named by a key, and not by a `type`."""
    return {name: _object(MECHANISMS[name].fields, {}) | {"description": MECHANISMS[name].__doc__} for name in names}


def _list(entry: Schema, most: int) -> Schema:
    return {"type": "array", "items": entry, "minItems": 1, "maxItems": most}


def _object(fields: Fields, other_keys: Schema, required: Iterable[str] = ()) -> Schema:
    """Describe an object that has these fields and these other keys, and no more."""
    properties = {name: _field(field) for name, field in fields.items()}
    required_fields = [name for name, field in fields.items() if field.default is REQUIRED]
    return {
        "type": "object",
        "properties": properties | other_keys,
        "required": [*required, *required_fields],
        "additionalProperties": False,
    }


def _field(field: Field) -> Schema:
    schema = field.schema() | {"description": field.doc}
    if field.default is not REQUIRED and not callable(field.default):
        schema["default"] = field.default
    return schema
