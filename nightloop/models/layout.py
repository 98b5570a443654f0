"""A loop unrolled into the sublayers that run, with what each borrows and whose parameters it uses."""

from dataclasses import dataclass, field
from typing import Any

from nightloop.models.fields import Values
from nightloop.models.setting import Item, LayerLoop, Loop
from nightloop.models.specs.base import Shapes, inside, norm
from nightloop.models.specs.frame import CACHE_SHARES, WEIGHT_SHARES


@dataclass(eq=False)
class Position:
    item: Item
    layer: int
    """The physical layer, or the cell's number. An injection has the layer that follows it."""
    borrows: dict[str, int] = field(default_factory=dict)
    """Caches that it reads, each with the layer that produces it."""
    lends: dict[str, int] = field(default_factory=dict)
    repeats: "Position | None" = None
    """The first run of its layer, if this is a later one."""
    owners: "dict[str, Position]" = field(default_factory=dict)
    """For each parameter that is not its own, the position that has it."""

    def values(self, root: Values) -> dict[str, Any]:
        return {**root, **self.item.values, "borrows": self.borrows}

    def shapes(self, root: Values) -> Shapes:
        branch = inside("branch", self.item.spec.shapes(self.values(root)))
        return norm("norm", self.item.norm, root["d_model"]) | branch


def matrices(position: Position, root: Values) -> dict[str, str]:
    """The parameters that a repeat reuses, each with the name that `repeat_untie` knows it by."""
    shapes = position.shapes(root)
    return {name: f"{position.item.type}.{name.split('.')[1]}" for name in shapes if len(shapes[name]) > 1}


def positions(loop: Loop, root: Values) -> list[Position]:
    if not isinstance(loop, LayerLoop):
        return [Position(item, number) for number, item in enumerate(loop.items, 1)]
    unrolled: list[Position] = []
    first_runs: dict[tuple[str, int], Position] = {}
    owners: dict[tuple[str, int, str], Position] = {}
    for number, (layer, slot) in enumerate(((layer, slot) for layer in loop.execution for slot in loop.slots), 1):
        if loop.injection and number in loop.injection.before:
            unrolled.append(Position(loop.injection.item, layer))
        position = Position(loop.slots[slot][layer - 1], layer, repeats=first_runs.get((slot, layer)))
        if slot == "A":
            _route_caches(position, loop)
        if first := position.repeats:
            tied = [name for name, known_as in matrices(position, root).items() if known_as not in loop.untied]
            position.owners = {name: first.owners.get(name, first) for name in tied}
        else:
            first_runs[slot, layer] = position
            # By name, because in one group a cache's consumer lacks parameters that the others have.
            for name in position.shapes(root):
                owner = owners.setdefault((slot, loop.producer(WEIGHT_SHARES[slot], layer), name), position)
                if owner is not position:
                    position.owners[name] = owner
        unrolled.append(position)
        if "workspace" in loop.extras and number % len(loop.slots) == 0:
            unrolled.append(Position(loop.extras["workspace"], layer))
    return unrolled + [Position(item, loop.depth) for item in loop.extras.values() if item.spec.slot == "attachment"]


def _route_caches(position: Position, loop: LayerLoop) -> None:
    for resource in CACHE_SHARES:
        for group in loop.share.get(resource, ()):
            if position.layer in group:
                (position.lends if position.layer == group[0] else position.borrows)[resource] = group[0]
