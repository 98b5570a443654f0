"""A setting in its expanded form: defaults filled in, selectors resolved, one entry per layer."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from nightloop.models.fields import Values, without_defaults
from nightloop.models.specs import MECHANISMS
from nightloop.models.specs.base import Mechanism
from nightloop.models.specs.frame import LM_HEAD, ROOT
from nightloop.models.specs.residuals import RESIDUALS, Residual

Groups = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Item:
    """One mechanism with its fields and its norm."""

    type: str
    values: Values
    norm: str
    """Never `none` for an A or an M."""
    path: str = field(compare=False)

    @property
    def spec(self) -> Mechanism:
        return MECHANISMS[self.type]

    def stated(self, root: Values) -> dict[str, Any]:
        """The type and the fields that differ from their defaults."""
        return {"type": self.type} | self.fields(root)

    def fields(self, root: Values) -> dict[str, Any]:
        return without_defaults(self.values, self.spec.fields, root)


@dataclass(frozen=True)
class Injection:
    item: Item
    before: tuple[int, ...]
    """Executed sublayers, counted from 1."""


@dataclass(frozen=True)
class LayerLoop:
    """Layers are numbered in the order in which they first run."""

    slots: Mapping[str, tuple[Item, ...]]
    """For A, and for M if there is one, the item of every layer."""
    share: Mapping[str, Groups]
    """For each shared resource, its sorted groups of layers. `share_weights` is expanded into these."""
    execution: tuple[int, ...]
    untied: tuple[str, ...]
    residual: Values
    """Its `type` and its fields."""
    injection: Injection | None
    extras: Mapping[str, Item] = field(default_factory=dict)
    """A workspace after each layer, and a brain beside them all."""

    @property
    def depth(self) -> int:
        return len(self.slots["A"])

    @property
    def items(self) -> list[Item]:
        return [item for layer in zip(*self.slots.values(), strict=True) for item in layer]

    @property
    def residual_spec(self) -> Residual:
        return RESIDUALS[self.residual["type"]]

    def producer(self, resource: str, layer: int) -> int:
        """The layer whose `resource` this layer uses: itself, unless it is a consumer."""
        return next((group[0] for group in self.share.get(resource, ()) if layer in group), layer)

    def wiring(self, root: Values) -> dict[str, Any]:
        """Its residual, order, injection and extras as they are written, less those at their defaults."""
        written: dict[str, Any] = {}
        kind = self.residual["type"]
        if stated := without_defaults(self.residual, self.residual_spec.fields, root):
            written["residual"] = {"type": kind} | stated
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
        return {"layer_loop": _expanded(self.items, root), "share": self.share} | self.wiring(root)


@dataclass(frozen=True)
class TimeLoop:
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


@dataclass(frozen=True)
class Setting:
    """Two spellings of one model parse to equal Settings."""

    root: Values
    loops: tuple[Loop, ...]
    head: Values

    def __hash__(self) -> int:
        return hash(self.id)

    @property
    def items(self) -> list[Item]:
        """Of every kind."""
        items = [item for loop in self.loops for item in loop.items]
        for loop in self.loops:
            if isinstance(loop, LayerLoop):
                items += [*loop.extras.values(), *([loop.injection.item] if loop.injection else [])]
        return items

    @property
    def wired(self) -> bool:
        return any(item.spec.wired for item in self.items)

    @property
    def head_width(self) -> int:
        last = [item for loop in self.loops[-1:] for item in loop.items[-1:]]
        return last[0].spec.width({**self.root, **last[0].values}) if last else self.root["d_model"]

    @cached_property
    def id(self) -> str:
        # Defaults stay out of the hash, so that a field added to the language changes no stored id.
        form = [
            without_defaults(self.root, ROOT, {}),
            [loop.expanded(self.root) for loop in self.loops],
            without_defaults(self.head, LM_HEAD, self.root),
        ]
        return hashlib.sha256(json.dumps(form, sort_keys=True).encode()).hexdigest()[:12]
