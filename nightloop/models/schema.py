"""A JSON Schema for editors, from the field definitions. Rules that span fields are left to `parse`."""

from collections.abc import Iterable
from typing import Any

from nightloop.models.fields import REQUIRED, Fields
from nightloop.models.sharing import SLOT_OF
from nightloop.models.specs import MECHANISMS, OPERATIONS
from nightloop.models.specs.frame import EXTRAS, LAYER_LOOP, LM_HEAD, MAX_ITEMS, MAX_LAYERS, MAX_OPERATIONS, NORM, ROOT
from nightloop.models.specs.residuals import RESIDUALS

Schema = dict[str, Any]

_LAYER = {"type": "integer", "minimum": 1}
_SELECTOR = {"anyOf": [_LAYER, {"type": "string", "pattern": r"^array\( *\d+ *, *\d+ *(, *\d+ *)?\)$"}]}


def json_schema() -> Schema:
    layers = {"anyOf": [_SELECTOR, _list(_SELECTOR, 2 * MAX_LAYERS)]}
    residuals = [_object(spec.fields, {"type": {"const": name}}, ["type"]) for name, spec in RESIDUALS.items()]
    layer_loop = {
        "residual": {"anyOf": [{"enum": list(RESIDUALS)}, *residuals]},
        "share": _object({}, dict.fromkeys(SLOT_OF, _list(layers, MAX_LAYERS))),
        "execution": _list(_LAYER, MAX_LAYERS),
        "repeat_untie": _list({"type": "string"}, MAX_ITEMS),
        "over-encoding": _object(MECHANISMS["over-encoding"].fields, {"layers": layers}, ["layers"]),
        "body": _list(_items(("A", "M"), {"layers": layers}), 2 * MAX_ITEMS),
    } | _alone(EXTRAS)
    operations = {
        "layer_loop": _object({**LAYER_LOOP, "norm": NORM}, layer_loop, ["body"]),
        "time_loop": _object({}, {"body": _list(_items(("cell",), {}), MAX_ITEMS)}, ["body"]),
        "lm_head": _object(LM_HEAD, {}),
    } | _alone(OPERATIONS)
    forward = _list(_object({}, operations) | {"minProperties": 1, "maxProperties": 1}, MAX_OPERATIONS)
    root = _object({**ROOT, "norm": NORM}, {"forward": forward, "$schema": {"type": "string"}}, ["forward"])
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "A nightloop setting"} | root


def _items(slots: tuple[str, ...], extra: Schema) -> Schema:
    return {
        "oneOf": [
            _object({**spec.fields, "norm": NORM}, {"type": {"const": name}} | extra, ["type"])
            | {"description": spec.__doc__}
            for name, spec in MECHANISMS.items()
            if spec.slot in slots
        ]
    }


def _alone(names: Iterable[str]) -> dict[str, Schema]:
    return {name: _object(MECHANISMS[name].fields, {}) | {"description": MECHANISMS[name].__doc__} for name in names}


def _list(entry: Schema, most: int) -> Schema:
    return {"type": "array", "items": entry, "minItems": 1, "maxItems": most}


def _object(fields: Fields, extra: Schema, required: Iterable[str] = ()) -> Schema:
    properties = {}
    for name, field in fields.items():
        fixed = field.default is not REQUIRED and not callable(field.default)
        properties[name] = field.schema() | {"description": field.doc} | ({"default": field.default} if fixed else {})
    return {
        "type": "object",
        "properties": properties | extra,
        "required": [*required, *(name for name, field in fields.items() if field.default is REQUIRED)],
        "additionalProperties": False,
    }
