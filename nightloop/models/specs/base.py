"""What the language must know about a mechanism, without torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

from nightloop.models.fields import Fields, Values

Shapes = dict[str, tuple[int, ...]]
Slot = Literal["A", "M", "cell"]
"""A mixes positions, M works on each position alone, and a cell is a step of a time_loop."""


@dataclass(frozen=True)
class Lock:
    """Fields that make sense only when moved together, and details that rarely deserve a trial."""

    members: tuple[str, ...]
    weak: tuple[str, ...] = ()


class Mechanism:
    """A spec. Its methods take `v`: the root's values together with the mechanism's own."""

    slot: ClassVar[Slot]
    module: ClassVar[str]
    """`file.Class` under `models/modules`. It is called with `reads` and `fields` as keywords."""
    reads: ClassVar[tuple[str, ...]] = ("d_model",)
    fields: ClassVar[Fields]
    locks: ClassVar[Mapping[str, Lock]] = {}

    def check(self, v: Values, path: str) -> None:
        """Raise SettingError if fields that are legal alone do not fit together."""

    def shapes(self, v: Values) -> Shapes:
        """Every parameter of the module, by name."""
        raise NotImplementedError

    def flops(self, v: Values, length: int) -> int:
        """Forward FLOPs per token in a sequence of `length`. By default, one product with each matrix."""
        return sum(2 * shape[0] * shape[1] for shape in self.shapes(v).values() if len(shape) == 2)

    def activations(self, v: Values, length: int) -> int:
        """Roughly how many numbers per token the backward pass keeps."""
        raise NotImplementedError


def linear(name: str, inputs: int, outputs: int, bias: bool = False) -> Shapes:
    return {f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if bias else {})


def norm(name: str, kind: str, width: int) -> Shapes:
    """`kind` is rms_norm, layer_norm or none, with or without pre_ or post_."""
    if kind == "none":
        return {}
    return {f"{name}.weight": (width,)} | ({f"{name}.bias": (width,)} if "layer" in kind else {})
