"""A setting in figures and rows, for people to read."""

from typing import Any

from nightloop.models.canonical import canonical, nodes
from nightloop.models.layout import Position, positions
from nightloop.models.setting import Setting
from nightloop.models.size import position_size, size

Q_CONTEXT = 511


def summary(written: dict[str, Any], setting: Setting) -> dict[str, Any]:
    total = size(setting, Q_CONTEXT)
    return {
        "id": setting.id,
        "nodes": nodes(written) - ("$schema" in written),
        "canonical_nodes": nodes(canonical(setting)),
        "parameters": total.parameters,
        "flops": total.flops,
    }


def layer_table(setting: Setting) -> list[dict[str, Any]]:
    """One row for each sublayer that runs."""
    rows = []
    for number, loop in enumerate(setting.loops, 1):
        for position in positions(loop, setting.root):
            item, own = position.item, position_size(position, setting.root, Q_CONTEXT)
            row = {"loop": number, "layer": position.layer, "type": item.type, "norm": item.norm}
            rows.append(
                row
                | {"fields": item.values, "parameters": own.parameters, "flops": own.flops, "shares": _shares(position)}
            )
    return rows


def _shares(position: Position) -> list[str]:
    owners = sorted({owner.layer for owner in position.owners.values()})
    caches = [f"{resource} from layer {layer}" for resource, layer in position.borrows.items()]
    return [f"weights from layer {layer}" for layer in owners] + caches
