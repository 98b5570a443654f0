"""The JSON Schema of a reply, for endpoints that can hold a model to one."""

from typing import Any

from nightloop.config.loop_yaml import Config
from nightloop.config.space import Choices, Range

Schema = dict[str, Any]


def reply_format(config: Config) -> dict[str, Any]:
    """Return the `response_format` of a request whose reply is to be an idea in JSON, and nothing else."""
    params: dict[str, Schema] = {name: _like(value) for name, value in config.usual_params.items()}
    params |= {name: _values_of(dimension) for name, dimension in config.space.items()}
    parts = {"hypothesis": {"type": "string"}, "params": _object(params, required=[])}
    if config.task.traits.edits_settings:
        parts["setting"] = {"type": "object"}  # `parse` checks it, and says what is wrong
    schema = _object(parts, required=["hypothesis", "params"])
    return {"type": "json_schema", "json_schema": {"name": "idea", "schema": schema}}


def _object(properties: dict[str, Schema], required: list[str]) -> Schema:
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _like(value: object) -> Schema:
    return {"type": {str: "string", bool: "boolean"}.get(type(value), "number")}


def _values_of(dimension: Range | Choices) -> Schema:
    if isinstance(dimension, Choices):
        return {"enum": list(dimension.domain)}
    return {"type": "integer" if dimension.whole else "number", "minimum": dimension.low, "maximum": dimension.high}
