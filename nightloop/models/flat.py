"""A setting as one flat table of values, for a spreadsheet's columns and MLflow's parameters."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from nightloop.models.fields import Values
from nightloop.models.setting import Item, LayerLoop, Loop, Setting, TimeLoop

_SIZES_OF_THE_GRAPH = ("neurons", "edges", "port_cells", "mushroom_cells")

Scalar = bool | int | float | str


def flatten(setting: Setting) -> dict[str, Scalar]:
    """Give every field, defaults included, under the name that `search.locks` has for it, as in `mlp.hidden_dim`.

    The root's fields go by their bare names. Where layers differ in a field, its values are listed as text.
    """
    values: dict[str, list[Scalar]] = defaultdict(list)
    for name, value in _fields(setting):
        if value is not None and _scalar(value) not in values[name]:
            values[name].append(_scalar(value))
    return {name: found[0] if len(found) == 1 else ", ".join(map(str, found)) for name, found in values.items()}


def _fields(setting: Setting) -> Iterator[tuple[str, Any]]:
    for key, value in setting.root.items():
        if setting.wired or key not in _SIZES_OF_THE_GRAPH:
            yield key, value
    for loop in setting.loops:
        yield from _fields_of_loop(loop)
    for item in setting.items:
        yield from _owned(item.type, item.values)
    yield from _owned("lm_head", setting.head)


def _fields_of_loop(loop: Loop) -> Iterator[tuple[str, Any]]:
    for item in loop.items:
        yield from _fields_of_slot(item)
    if isinstance(loop, TimeLoop):
        yield "time_loop.cells", len(loop.items)
    if isinstance(loop, LayerLoop):
        residual = dict(loop.residual)
        kind = residual.pop("type")
        repeats = len(loop.execution) - loop.depth
        yield from _owned("layer_loop", {"iteration": loop.depth, "repeats": repeats, "residual": kind})
        yield from _owned(kind, residual)
        yield from _owned("share", loop.share)
        if loop.untied:
            yield "layer_loop.repeat_untie", loop.untied
        if loop.injection:
            yield "over-encoding.layers", loop.injection.before


def _fields_of_slot(item: Item) -> Iterator[tuple[str, Any]]:
    return _owned(item.spec.slot, {"type": item.type, "norm": item.norm})


def _owned(owner: str, values: Values) -> Iterator[tuple[str, Any]]:
    return ((f"{owner}.{key}", value) for key, value in values.items())


def _scalar(value: Any) -> Scalar:
    return value if isinstance(value, Scalar) else json.dumps(value)
