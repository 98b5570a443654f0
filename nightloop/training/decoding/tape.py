"""The steps that a recording has collected, and which tensors vary from token to token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nightloop.kernels.replay import OUTER_AXES, TYPES, packed


class Unrecordable(Exception):
    """What a module did would not be the same for every token."""


@dataclass(eq=False)
class Slot:
    """The room for one tensor's storage, in every lane."""

    size: int
    lasting: bool = False
    """Whether it outlives a step. Other slots share their room, when they are not needed at the same time."""


class Place(NamedTuple):
    """A view of a slot, or of a constant tensor. The offset and the strides count elements."""

    home: Slot | Tensor
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class Native(NamedTuple):
    """A step that C runs: an instruction of replay.c. All its places have the same axes, of which the last is a row."""

    name: str
    outputs: list[Place]
    inputs: list[Place]
    numbers: Sequence[int]
    scalar: float


class Callback(NamedTuple):
    """A step that Python runs, in one lane at a time: `function(lane, *inputs)` gives the outputs."""

    function: Callable[..., Sequence[Tensor]]
    outputs: list[Place]
    inputs: list[Place | None]


class Tape:
    """A recording in progress. A tensor is a variable if it depends on the token, its position or the state.

    Any other is a constant, so all that follows from the weights alone is computed only once.
    """

    def __init__(self, model: nn.Module) -> None:
        self.steps: list[Native | Callback] = []
        self._slots: dict[int, Slot] = {}
        self._variables: list[Tensor] = []  # kept, so that no later tensor gets the same address
        self._weights = {_address(tensor) for tensor in chain(model.parameters(), model.buffers())}
        self._packed: dict[Any, Tensor] = {}

    def is_variable(self, value: Any) -> bool:
        return isinstance(value, Tensor) and _address(value) in self._slots

    def is_weight(self, tensor: Tensor) -> bool:
        return _address(tensor) in self._weights

    def variable(self, tensor: Tensor, lasting: bool = False) -> Tensor:
        """Give a tensor's storage a slot, unless it has one or is empty."""
        size = tensor.untyped_storage().nbytes()
        if size:
            slot = self._slots.setdefault(_address(tensor), Slot(size))
            slot.lasting |= lasting
            self._variables.append(tensor)
        return tensor

    def place(self, tensor: Tensor) -> Place:
        home: Slot | Tensor | None = self._slots.get(_address(tensor))
        if home is None:
            # A weight may get other storage later, and the step may yet write to a constant of its own making.
            home = tensor.detach() if self.is_weight(tensor) else _storage_of(tensor).clone()
        return Place(home, tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def emit(
        self,
        name: str,
        out: Tensor,
        *inputs: Tensor,
        numbers: Sequence[int] = (),
        scalar: float = 0,
        rows: bool = False,
    ) -> Tensor:
        """Add an instruction that writes `out`, and return that.

        The inputs are broadcast to its shape. With `rows`, each keeps its own last axis, and no other joins that.
        """
        if not out.numel():
            return out
        places = [self.place(tensor) for tensor in (self.variable(out), *inputs)]
        if any(place.dtype not in TYPES for place in places):
            raise Unrecordable(f"C has no {name} for these types")
        first, *others = _with_fewest_axes(places, rows)
        self.steps.append(Native(name, [first], others, numbers, scalar))
        return out

    def call_back(
        self, function: Callable[..., Any], outputs: Sequence[Tensor], inputs: Sequence[Tensor | None]
    ) -> None:
        places = [self.place(self.variable(tensor)) for tensor in outputs if tensor.numel()]
        if len(places) < len(outputs):
            raise Unrecordable("a result is empty")
        self.steps.append(Callback(function, places, [None if x is None else self.place(x) for x in inputs]))

    def cast(self, value: Tensor | float, dtype: torch.dtype) -> Tensor:
        """Give a tensor or a number as a tensor of this type."""
        if not isinstance(value, Tensor):
            return torch.tensor(value, dtype=dtype)
        if value.dtype == dtype or not self.is_variable(value):
            return value.to(dtype)
        return self.emit("COPY", torch.zeros(value.shape, dtype=dtype), value)

    def dense(self, x: Tensor) -> Tensor:
        """Give a tensor whose rows' elements lie side by side."""
        if x.stride(-1) == 1 or x.shape[-1] == 1:
            return x
        return self.emit("COPY", torch.zeros(x.shape, dtype=x.dtype), x)

    def overwrite(self, target: Tensor, source: Tensor) -> None:
        """Copy into a tensor that exists already. A constant then becomes a variable, which starts as it was."""
        if not self.is_variable(target):
            whole = _storage_of(target)
            self.emit("COPY", whole, whole.clone())
        self.emit("COPY", target, source)

    def packed(self, matrices: Tensor) -> Tensor:
        """Give constant matrices [..., depth, columns] as products read them. A shared weight is packed only once."""
        if not self.is_weight(matrices):
            return packed(matrices).flatten()
        key = (_address(matrices), matrices.storage_offset(), matrices.shape, matrices.stride())
        if key not in self._packed:
            self._packed[key] = packed(matrices).flatten()
            self._weights.add(_address(self._packed[key]))
        return self._packed[key]


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _storage_of(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)


def _with_fewest_axes(places: list[Place], rows: bool) -> list[Place]:
    """Broadcast places to the first one's shape, and merge the axes that all of them walk through as one."""
    shape = places[0].shape or (1,)
    strides = [_broadcast_strides(place, len(shape)) for place in places]
    axes = list(zip(shape, zip(*strides, strict=True), strict=True))  # each is a size, and every place's stride
    row = [axes.pop()] if rows else []
    merged: list[tuple[int, tuple[int, ...]]] = []
    for size, steps in axes:
        if size == 1:
            continue
        if merged and merged[-1][1] == tuple(size * step for step in steps):
            size *= merged.pop()[0]
        merged.append((size, steps))
    merged += row
    if len(merged) > OUTER_AXES + 1:
        raise Unrecordable(f"an operator works on {len(merged)} axes")
    merged[:0] = [(1, (0,) * len(places))] * (OUTER_AXES + 1 - len(merged))
    sizes, steps_by_axis = zip(*merged, strict=True)
    steps_by_place = zip(*steps_by_axis, strict=True)
    return [place._replace(shape=sizes, strides=own) for place, own in zip(places, steps_by_place, strict=True)]


def _broadcast_strides(place: Place, axes: int) -> list[int]:
    strides = [0 if size == 1 else stride for size, stride in zip(place.shape, place.strides, strict=True)]
    return [0] * (axes - len(strides)) + strides
