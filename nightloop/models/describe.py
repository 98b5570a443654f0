"""Describes a setting in figures and rows, for people to read."""

from typing import Any

from nightloop.models.canonical import canonical, nodes
from nightloop.models.layout import Position, positions
from nightloop.models.setting import Setting
from nightloop.models.size import position_size, size

Q_CONTEXT = 511
"""FLOPs are given for sequences of this length, which is that of the task Q."""


def summary(written: dict[str, Any], setting: Setting) -> dict[str, Any]:
    """Give a setting's id and sizes. `written` is its JSON as the user wrote it."""
    total = size(setting, Q_CONTEXT)
    return {
        "id": setting.id,
        "nodes": nodes({key: value for key, value in written.items() if key != "$schema"}),
        "canonical_nodes": nodes(canonical(setting)),
        "parameters": total.parameters,
        "flops": total.flops,
        "memory_bytes": total.memory_bytes,
    }


def layer_table(setting: Setting) -> list[dict[str, Any]]:
    """Give one row for each sublayer that runs."""
    rows = []
    for number, loop in enumerate(setting.loops, 1):
        for position in positions(loop, setting.root):
            sublayer_size = position_size(position, setting.root, Q_CONTEXT)
            row = {
                "loop": number,
                "layer": position.layer,
                "type": position.item.type,
                "norm": position.item.norm,
                "fields": position.item.values,
                "parameters": sublayer_size.parameters,
                "flops": sublayer_size.flops,
                "shares": _shares(position),
            }
            rows.append(row)
    return rows


def _shares(position: Position) -> list[str]:
    """Say in words what a sublayer takes from other layers."""
    owners = sorted({owner.layer for owner in position.owners.values()})
    weights = [f"weights from layer {layer}" for layer in owners]
    caches = [f"{resource} from layer {layer}" for resource, layer in position.borrows.items()]
    return weights + caches
