"""Describes a setting in figures and rows, for people to read."""

from typing import Any

from nightloop.models.canonical import canonical, nodes
from nightloop.models.layout import Position, positions
from nightloop.models.setting import LayerLoop, Setting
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
                "inner_norms": _inner_norms(position, setting),
                "fields": position.item.values,
                "parameters": sublayer_size.parameters,
                "flops": sublayer_size.flops,
                "shares": _shares(position),
            }
            rows.append(row)
    return rows


def norm_counts(setting: Setting) -> dict[str, int]:
    """Count the normalisation layers that a token passes, by where they are. Places without any are left out."""
    sublayers = [position for loop in setting.loops for position in positions(loop, setting.root)]
    layer_loops = [loop for loop in setting.loops if isinstance(loop, LayerLoop)]
    counts = {
        "embedding": _count_norms([setting.root["embed_norm"]]),
        "sublayers": _count_norms([position.item.norm for position in sublayers]),
        "mechanisms": sum(len(_inner_norms(position, setting)) for position in sublayers),
        "residuals": sum(loop.residual_spec.norms(loop.sublayers_run) for loop in layer_loops),
        "head": _count_norms([setting.head["norm"]]),
        "recall": 1 if setting.root["recall"] else 0,
    }
    return {place: count for place, count in counts.items() if count}


def _count_norms(kinds: list[str]) -> int:
    return len(kinds) - kinds.count("none")


def _inner_norms(position: Position, setting: Setting) -> list[str]:
    return position.item.spec.inner_norms(position.values(setting.root))


def _shares(position: Position) -> list[str]:
    """Say in words what a sublayer takes from other layers."""
    owners = sorted({owner.layer for owner in position.owners.values()})
    weights = [f"weights from layer {layer}" for layer in owners]
    caches = [f"{resource} from layer {layer}" for resource, layer in position.borrows.items()]
    return weights + caches
