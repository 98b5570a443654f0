"""How far apart two settings are: as models, and as text."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nightloop.models.fields import at
from nightloop.models.layout import Position, positions
from nightloop.models.setting import LayerLoop, Loop, Setting
from nightloop.models.specs.frame import WEIGHT_SHARES

Facts = dict[str, Any]
"""Never holds None, which stands for a field that is absent."""


@dataclass(frozen=True)
class Edit:
    """One field that differs. A distance is a count of these."""

    place: str
    field: str
    before: Any
    after: Any


def semantic_edits(a: Setting, b: Setting) -> list[Edit]:
    """The differing fields of the expanded settings, under the cheapest alignment of their layers.

    Two layers are as far apart as they have differing fields, and a missing layer is one with no fields. That is a
    metric on layers, so the edit distance that it induces is a metric on settings.
    """
    frame = _differences("root", dict(a.root), dict(b.root)) + _differences("lm_head", dict(a.head), dict(b.head))
    return frame + _aligned(_layers(a), _layers(b))


def coordinate_edits(a: object, b: object) -> list[Edit]:
    """The differing fields of the JSON as written."""
    return _differences("", dict(_leaves(a, "")), dict(_leaves(b, "")))


def _differences(place: str, a: Facts, b: Facts) -> list[Edit]:
    return [Edit(place, key, a.get(key), b.get(key)) for key in a | b if a.get(key) != b.get(key)]


def _leaves(value: object, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, entry in value.items():
            if key != "$schema":
                yield from _leaves(entry, at(path, key.lower()))
    elif isinstance(value, list) and any(isinstance(entry, dict) for entry in value):
        for index, entry in enumerate(value):
            yield from _leaves(entry, f"{path}[{index}]")
    else:
        yield path, value


def _layers(setting: Setting) -> list[Facts]:
    """Each layer that runs, with all there is to know about it. It refers to others by how far back they are."""
    layers: list[Facts] = []
    for number, loop in enumerate(setting.loops):
        first, injected = len(layers), {}
        began: dict[int, int] = {}
        for position in positions(loop, setting.root):
            if position.item.spec.slot == "injection":
                injected = {f"over-encoding.{key}": value for key, value in position.item.values.items()}
                continue
            if position.item.spec.slot != "M":
                began.setdefault(position.layer, len(layers))
                layers.append({})
            back = {layer: len(layers) - 1 - index for layer, index in began.items()}
            facts = _sublayer_facts(position, loop, back) | injected
            layers[-1] |= {f"{position.item.spec.slot}.{key}": value for key, value in facts.items()}
            injected = {}
        if number:
            layers[first]["starts_loop"] = True
    return layers


def _sublayer_facts(position: Position, loop: Loop, back: dict[int, int]) -> Facts:
    item = position.item
    facts: Facts = {"type": item.type, "norm": item.norm, **item.values}
    if not isinstance(loop, LayerLoop) or item.spec.slot not in WEIGHT_SHARES:
        return facts
    lenders = position.borrows | {"weights": loop.producer(WEIGHT_SHARES[item.spec.slot], position.layer)}
    facts |= {f"{name}_from": f"{back[layer]} back" for name, layer in lenders.items() if layer != position.layer}
    if item.spec.slot == "A":
        facts |= {f"residual.{key}": value for key, value in loop.residual.items()}
        if position.repeats:
            facts |= {"repeats": f"{back[position.layer]} back", "untied": loop.untied}
    return facts


def _aligned(a: list[Facts], b: list[Facts]) -> list[Edit]:
    def options(i: int, j: int) -> Iterator[tuple[int, int, int]]:
        """Each way to reach the alignment of a[:i] with b[:j]: its cost, and how many layers it takes from each."""
        if i and j:
            yield costs[i - 1, j - 1] + len(_differences("", a[i - 1], b[j - 1])), 1, 1
        if i:
            yield costs[i - 1, j] + len(a[i - 1]), 1, 0
        if j:
            yield costs[i, j - 1] + len(b[j - 1]), 0, 1

    costs: dict[tuple[int, int], int] = {}
    for i in range(len(a) + 1):
        for j in range(len(b) + 1):
            costs[i, j] = min(options(i, j), default=(0,))[0]
    edits: list[Edit] = []
    i, j = len(a), len(b)
    while i or j:
        _, from_a, from_b = min(options(i, j))
        place = f"layer {i}" if from_a and from_b else f"remove layer {i}" if from_a else f"add layer {j}"
        edits = _differences(place, a[i - 1] if from_a else {}, b[j - 1] if from_b else {}) + edits
        i, j = i - from_a, j - from_b
    return edits
