"""A setting in its expanded form: defaults filled in, selectors resolved, and one entry for each layer."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from nightloop.models.fields import Values, without_defaults
from nightloop.models.specs import CELLS, MECHANISMS
from nightloop.models.specs.base import Mechanism
from nightloop.models.specs.frame import LM_HEAD, ROOT
from nightloop.models.specs.residuals import RESIDUALS, Residual

_ID_LENGTH = 12


@dataclass(frozen=True, kw_only=True)
class Item:
    """One mechanism with the values of its fields and its norm."""

    type: str
    values: Values
    norm: str
    """It is never `none` for an A or an M."""
    path: str = field(compare=False)
    """Where it is written in the JSON."""
    is_cell: bool = False
    """Whether it stands in a time_loop."""

    @property
    def spec(self) -> Mechanism:
        return CELLS[self.type] if self.is_cell else MECHANISMS[self.type]

    def stated(self, root: Values) -> dict[str, Any]:
        """Return what has to be written of it: its type, and the fields that differ from their defaults."""
        return {"type": self.type} | self.fields(root)

    def fields(self, root: Values) -> dict[str, Any]:
        """Return the fields that differ from their defaults."""
        return without_defaults(self.values, self.spec.fields, root)

    def width(self, root: Values) -> int:
        """Return the width of its output."""
        return self.spec.width({**root, **self.values})


Slots = Mapping[str, tuple[Item, ...]]
"""For the slot A, and for M if there is one, the item of every layer."""
Groups = tuple[tuple[int, ...], ...]
"""Groups of layers that share something. The first layer of each produces it."""


@dataclass(frozen=True, kw_only=True)
class Injection:
    """A mechanism that adds to the stream between a loop's sublayers."""

    item: Item
    before: tuple[int, ...]
    """The sublayers that it comes before, counted from 1 in the order in which they run."""


@dataclass(frozen=True, kw_only=True)
class LayerLoop:
    """A stack of layers, which are numbered from 1 in the order in which they first run."""

    slots: Slots
    share: Mapping[str, Groups]
    """For each shared resource, its sorted groups of layers. `share_weights` is expanded into these."""
    execution: tuple[int, ...]
    """The layers in the order in which they run. One may run several times."""
    residual: Values
    """The residual's `type` and its fields."""
    untied: tuple[str, ...] = ()
    """The matrices that each run of a repeated layer has to itself."""
    injection: Injection | None = None
    extras: Mapping[str, Item] = field(default_factory=dict)
    """The workspace after each layer, and the brain beside them all, where the loop has them."""

    @property
    def depth(self) -> int:
        return len(self.slots["A"])

    @property
    def sublayers_run(self) -> int:
        """How many A and M sublayers run, repeats included."""
        return len(self.execution) * len(self.slots)

    @property
    def items(self) -> list[Item]:
        """The A and M items, layer by layer."""
        return [item for layer in zip(*self.slots.values(), strict=True) for item in layer]

    @property
    def residual_spec(self) -> Residual:
        return RESIDUALS[self.residual["type"]]

    def producer(self, resource: str, layer: int) -> int:
        """Find the layer whose `resource` this layer uses. That is the layer itself, unless it is a consumer."""
        for group in self.share.get(resource, ()):
            if layer in group:
                return group[0]
        return layer

    def stated_options(self, root: Values) -> dict[str, Any]:
        """Write its residual, order of execution, injection and extras, apart from those at their defaults."""
        written: dict[str, Any] = {}
        kind = self.residual["type"]
        residual_fields = without_defaults(self.residual, self.residual_spec.fields, root)
        if residual_fields:
            written["residual"] = {"type": kind} | residual_fields
        elif kind != "standard":
            written["residual"] = kind
        if len(self.execution) > self.depth:
            written["execution"] = list(self.execution)
        if self.untied:
            written["repeat_untie"] = list(self.untied)
        if self.injection:
            written["over-encoding"] = self.injection.item.fields(root) | {"layers": list(self.injection.before)}
        return written | {name: item.fields(root) for name, item in self.extras.items()}

    def expanded(self, root: Values) -> dict[str, Any]:
        """Return the form that a setting's id is hashed from. Stored ids depend on it."""
        return {"layer_loop": _expanded(self.items, root), "share": self.share} | self.stated_options(root)


@dataclass(frozen=True)
class TimeLoop:
    """Cells, each of which runs over all of time before the next."""

    items: list[Item]

    def expanded(self, root: Values) -> dict[str, Any]:
        return {"time_loop": _expanded(self.items, root)}


@dataclass(frozen=True)
class Operation:
    """A mechanism that stands in `forward` by itself."""

    item: Item

    @property
    def items(self) -> list[Item]:
        return [self.item]

    def expanded(self, root: Values) -> dict[str, Any]:
        return {self.item.type: self.item.fields(root)}


def _expanded(items: list[Item], root: Values) -> list[dict[str, Any]]:
    return [item.stated(root) | {"norm": item.norm} for item in items]


Loop = LayerLoop | TimeLoop | Operation
"""An entry of `forward` before the head. A lone operation counts as a loop of one sublayer."""


@dataclass(frozen=True, kw_only=True)
class Setting:
    """The complete description of a language model. Two spellings of one model parse to equal Settings."""

    root: Values
    loops: tuple[Loop, ...]
    head: Values

    def __hash__(self) -> int:
        return hash(self.id)

    @property
    def items(self) -> list[Item]:
        """All its mechanisms, extras and injections included."""
        items = [item for loop in self.loops for item in loop.items]
        for loop in self.loops:
            if isinstance(loop, LayerLoop):
                items += loop.extras.values()
                if loop.injection:
                    items.append(loop.injection.item)
        return items

    @property
    def wired(self) -> bool:
        """Whether it runs on a connectome."""
        return any(item.spec.wired for item in self.items)

    @property
    def head_width(self) -> int:
        """The width that the head reads, which is that of the last mechanism's output."""
        if not self.loops:
            return self.root["d_model"]
        return self.loops[-1].items[-1].width(self.root)

    @cached_property
    def id(self) -> str:
        """A hash of the setting. Defaults stay out of it, so that a new field in the language changes no stored id."""
        form = [
            without_defaults(self.root, ROOT, {}),
            [loop.expanded(self.root) for loop in self.loops],
            without_defaults(self.head, LM_HEAD, self.root),
        ]
        return hashlib.sha256(json.dumps(form, sort_keys=True).encode()).hexdigest()[:_ID_LENGTH]
