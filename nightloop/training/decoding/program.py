"""A finished tape, laid out in memory, and the lanes that it runs on."""

import ctypes
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import groupby
from operator import getitem
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nightloop.kernels.replay import TYPES, Instruction, Operand, instruction_codes, replay_function
from nightloop.kernels.writing import Text, write_function
from nightloop.models.modules.parts import State
from nightloop.training.decoding.tape import Callback, Native, Place, Slot

CACHE_LINE = 64
OUT_OF_RANGE = "A token or a position is out of the model's range."
Step = Native | Callback


@dataclass(frozen=True, kw_only=True)
class StateEntry:
    """Where a lane keeps one part of a model's state: in a place of its memory, or for a module that runs in Python."""

    path: tuple[int, ...]
    place: Place | None = None
    is_cache: bool = False
    module: Any = None


class Program:
    """One token's step of a model, ready to be replayed. It is never changed, so any thread may run it."""

    def __init__(self, steps: list[Step], position: Place, ids: Place, logits: Place, state: list[StateEntry]) -> None:
        self.logits = logits
        self.state = state
        self.steps = _without_dead_steps(steps)  # these also keep alive the constants that C points to
        lasting = [position, ids, logits, *(entry.place for entry in state if entry.place)]  # C wants position first
        self._offsets, self.size = _lay_out(self.steps, lasting)
        self.is_all_native = all(isinstance(step, Native) for step in self.steps)
        self._replay: Any = replay_function()
        self._write: Any = write_function()
        self._token_index = self.offset(ids) // ids.dtype.itemsize
        codes = instruction_codes()
        self._stretches: list[Any] = []
        for kind, group in groupby(self.steps, type):
            if kind is Callback:
                self._stretches += group
            else:
                instructions = [self._instruction(step, codes) for step in group if isinstance(step, Native)]
                self._stretches.append((Instruction * len(instructions))(*instructions))

    def step(self, tokens: Mapping["Lane", int]) -> None:
        """Read one more token into each of some lanes."""
        lanes = tokens.keys()
        for lane, token in tokens.items():
            lane.integers[self._token_index] = token
        addresses = (ctypes.c_void_p * len(lanes))(*[lane.address for lane in lanes])
        threads = torch.get_num_threads()
        for stretch in self._stretches:
            if isinstance(stretch, Callback):
                _call_back(stretch, lanes)
            elif self._replay(stretch, len(stretch), addresses, len(lanes), threads):
                raise IndexError(OUT_OF_RANGE)
        for lane in lanes:
            lane.position += 1

    def write(self, texts: "ctypes.Array[Text]", most_steps: int, seconds: float, interrupt: ctypes.c_int) -> int:
        """Have writing.c take some steps of a program that `is_all_native`, and say how many it took."""
        [tape] = self._stretches
        limits = (most_steps, seconds, ctypes.byref(interrupt))
        steps = self._write(tape, len(tape), self._token_index, texts, len(texts), *limits, torch.get_num_threads())
        if steps < 0:
            raise IndexError(OUT_OF_RANGE)
        return steps

    def offset(self, place: Place) -> int:
        """Say how many bytes into a lane a variable begins."""
        assert isinstance(place.home, Slot)
        return self._offsets[place.home] + place.offset * place.dtype.itemsize

    def _instruction(self, step: Native, codes: dict[str, int]) -> Instruction:
        places = [*step.outputs, *step.inputs]
        *sizes, width = places[0].shape
        return Instruction(
            code=codes[step.name],
            count=len(places),
            sizes=tuple(sizes),
            width=width,
            numbers=tuple(step.numbers),
            scalar=step.scalar,
            operands=tuple(map(self._operand, places)),
        )

    def _operand(self, place: Place) -> Operand:
        itemsize = place.dtype.itemsize
        if isinstance(place.home, Slot):
            address = self.offset(place)
        else:
            address = place.home.untyped_storage().data_ptr() + place.offset * itemsize
        *strides, step = place.strides
        return Operand(
            address=address,
            in_lane=isinstance(place.home, Slot),
            type=TYPES[place.dtype],
            strides=tuple(stride * itemsize for stride in strides),
            step=step,
        )


class Lane:
    """One sequence's memory: its state, and all that a step computes on the way to its logits."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._memory = _untouched_zeros(program.size)
        self._views: dict[int, Tensor] = {}
        self.address = self._memory.data_ptr()
        self.integers = self._memory.numpy().data.cast("q")
        self.logits = self.view(program.logits)
        self.states: dict[Any, State] = {}
        """Those of the modules that run in Python."""
        self.lent: dict[Any, Any] = {}
        """The caches that those modules lend to each other."""

    @property
    def position(self) -> int:
        """How many tokens it has read."""
        return self.integers[0]

    @position.setter
    def position(self, position: int) -> None:
        self.integers[0] = position

    def view(self, place: Place) -> Tensor:
        if id(place) not in self._views:
            if isinstance(place.home, Slot):
                storage = self._memory.view(place.dtype)
                offset = self.program.offset(place) // place.dtype.itemsize
            else:
                storage = place.home
                offset = place.offset
            self._views[id(place)] = storage.as_strided(place.shape, place.strides, offset)
        return self._views[id(place)]

    def load(self, state: State) -> None:
        """Carry on from a state that the model's `decode` gave."""
        self.position, *stages = state
        for entry in self.program.state:
            value: Any = reduce(getitem, entry.path, stages)
            if entry.place is None:
                self.states[entry.module] = value
            elif entry.is_cache:
                length, width = value.shape[-2:]
                self.view(entry.place)[..., self.position - length : self.position, :width] = value
            else:
                self.view(entry.place).copy_(value)


@torch.inference_mode(False)
def _untouched_zeros(size: int) -> Tensor:
    """Give zeroed bytes on a cache line. NumPy leaves the zeroing to the system, so a short text pays for few pages."""
    room = np.zeros(size + CACHE_LINE, np.uint8)
    start = -room.ctypes.data % CACHE_LINE
    return torch.from_numpy(room[start : start + size])


@torch.no_grad()
def _call_back(step: Callback, lanes: Iterable[Lane]) -> None:
    for lane in lanes:
        results = step.function(lane, *[place and lane.view(place) for place in step.inputs])
        for place, result in zip(step.outputs, results, strict=True):
            lane.view(place).copy_(result)


def _slots(places: Sequence[Place | None]) -> list[Slot]:
    return [place.home for place in places if place and isinstance(place.home, Slot)]


def _without_dead_steps(steps: list[Step]) -> list[Step]:
    """Leave out what neither the logits nor the next state depend on, such as the statistics of training."""
    needed: set[Slot] = set()
    kept = []
    for step in reversed(steps):
        if any(slot.lasting or slot in needed for slot in _slots(step.outputs)):
            needed.update(_slots(step.inputs))
            kept.append(step)
    return kept[::-1]


def _lay_out(steps: list[Step], lasting: list[Place]) -> tuple[dict[Slot, int], int]:
    """Give each slot's offset, and the size of a lane. Room is used again, so that a step stays in the cache."""
    uses = [_slots(lasting), *(_slots([*step.outputs, *step.inputs]) for step in steps)]
    last_use = {slot: index for index, slots in enumerate(uses) for slot in slots}
    offsets: dict[Slot, int] = {}
    free_by_size: dict[int, list[int]] = defaultdict(list)
    end = 0
    for index, slots in enumerate(uses):
        sizes = {slot: slot.size + -slot.size % CACHE_LINE for slot in slots}
        for slot, size in sizes.items():
            if slot in offsets:
                continue
            if free_by_size[size] and not slot.lasting:
                offsets[slot] = free_by_size[size].pop()
            else:
                offsets[slot] = end
                end += size
        for slot, size in sizes.items():
            if last_use[slot] == index and not slot.lasting:
                free_by_size[size].append(offsets[slot])
    return offsets, end
