"""A finished tape, laid out in memory, and the lanes that it runs on."""

import ctypes
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import groupby
from operator import getitem
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nightloop.kernels.replay import WEIGHTS_FOR_THREADS, replay_function
from nightloop.kernels.writing import write_function
from nightloop.models.modules.parts import State
from nightloop.training.decoding.layout import (
    CACHE_LINE,
    OUT_OF_RANGE,
    Step,
    instructions,
    lay_out,
    offset_of,
    steps_for,
)
from nightloop.training.decoding.prompt import PromptProgram
from nightloop.training.decoding.tape import Callback, Native, Place, Slot

MOST_SPARE_LANES = 16
"""Enough for all of a server's clients. Any more give their memory back."""


@dataclass(frozen=True, kw_only=True)
class StateEntry:
    """Where a lane keeps one part of a model's state: in a place of its memory, or for a module that runs in Python."""

    path: tuple[int, ...]
    place: Place | None = None
    is_cache: bool = False
    module: Any = None


class Program:
    """One token's step of a model, ready to be replayed. Any thread may run it."""

    def __init__(self, steps: list[Step], position: Place, ids: Place, logits: Place, state: list[StateEntry]) -> None:
        self.logits = logits
        self.state = state
        self._inputs = (position, ids)
        outputs = [logits, *(entry.place for entry in state if entry.place)]
        self.steps = steps_for(outputs, steps)  # these also keep alive the constants that C points to
        self.offsets, self.size = lay_out(self.steps, [position, ids, *outputs])  # C wants the position first
        self.is_all_native = all(isinstance(step, Native) for step in self.steps)
        self._replay: Any = replay_function()
        self._write: Any = write_function()
        self._token_index = offset_of(ids, self.offsets) // ids.dtype.itemsize
        self.spare_lanes: deque[Lane] = deque(maxlen=MOST_SPARE_LANES)
        """Those whose sequences are over. A new lane would have to get each of its pages from the system."""
        self._stretches: list[Any] = []
        for kind, group in groupby(self.steps, type):
            if kind is Callback:
                self._stretches += group
            else:
                self._stretches.append(instructions(list(group), in_lane=self.offsets, in_state={}))

    @cached_property
    def prompt(self) -> PromptProgram:
        """The same step for many tokens at once, if it `is_all_native`."""
        caches = [entry.place for entry in self.state if entry.place and entry.is_cache]
        carried = [entry.place for entry in self.state if entry.place and not entry.is_cache]
        return PromptProgram(self.steps, *self._inputs, caches=caches, carried=carried, offsets=self.offsets)

    def gains_from_threads(self) -> bool:
        """Tell whether most of the weights that a step reads are in matrices that threads share."""
        products = [step for step in self.steps if isinstance(step, Native) and step.name == "LINEAR"]
        sizes = [step.numbers[0] * step.outputs[0].shape[-1] for step in products]
        return sum(size for size in sizes if size >= WEIGHTS_FOR_THREADS) > sum(sizes) / 2

    def step(self, tokens: Mapping["Lane", int]) -> None:
        """Read one more token into each of some lanes."""
        lanes = tokens.keys()
        addresses = self._loaded(tokens)
        threads = torch.get_num_threads()
        for stretch in self._stretches:
            if isinstance(stretch, Callback):
                _call_back(stretch, lanes)
            elif self._replay(stretch, len(stretch), addresses, len(lanes), threads):
                raise IndexError(OUT_OF_RANGE)
        for lane in lanes:
            lane.position += 1

    def write(
        self,
        tokens: Mapping["Lane", int],
        samplers: list[int],
        most_steps: int,
        seconds: float,
        interrupt: ctypes.c_int,
        threads: int,
    ) -> int:
        """Read these tokens, and then those that the samplers at these addresses draw. Say how many steps that took.

        This needs a program that `is_all_native`.
        """
        [tape] = self._stretches
        texts = (self._loaded(tokens), (ctypes.c_void_p * len(samplers))(*samplers), len(tokens))
        limits = (most_steps, seconds, ctypes.byref(interrupt))
        steps = self._write(tape, len(tape), self._token_index, *texts, *limits, threads)
        if steps < 0:
            raise IndexError(OUT_OF_RANGE)
        return steps

    def _loaded(self, tokens: Mapping["Lane", int]) -> "ctypes.Array[ctypes.c_void_p]":
        """Put each token into its lane, and give the lanes' addresses."""
        for lane, token in tokens.items():
            lane.integers[self._token_index] = token
        return (ctypes.c_void_p * len(tokens))(*[lane.address for lane in tokens])


class Lane:
    """One sequence's memory: its state, and all that a step computes on the way to its logits."""

    def __init__(self, program: Program) -> None:
        self._offsets = program.offsets
        self._entries = program.state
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
                offset = offset_of(place, self._offsets) // place.dtype.itemsize
            else:
                storage = place.home
                offset = place.offset
            self._views[id(place)] = storage.as_strided(place.shape, place.strides, offset)
        return self._views[id(place)]

    def load(self, state: State) -> None:
        """Carry on from a state that the model's `decode` gave."""
        self.position, *stages = state
        for entry in self._entries:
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
