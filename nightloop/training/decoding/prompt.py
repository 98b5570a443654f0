"""Replays a step for many tokens of one sequence at once, so that a prompt reads each weight only a few times."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch

from nightloop.kernels.replay import prompt_function
from nightloop.training.decoding.layout import (
    OUT_OF_RANGE,
    Offsets,
    Step,
    instructions,
    lay_out,
    offset_of,
    slots_of,
    steps_for,
)
from nightloop.training.decoding.tape import Native, Place, Slot

MOST_CARRIED_BYTES = 2**13
"""A larger state is that of a scan, which `decode` has a kernel for."""


class PromptProgram:
    """The steps that the next state depends on. They leave the state that reading token by token would, bit for bit.

    A cache only grows, so all tokens can take a step before any takes the next. But the `carried` part of the state is
    overwritten by each token, so the steps from its first use to its last are taken by one token after another.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        position: Place,
        ids: Place,
        caches: list[Place],
        carried: list[Place],
        offsets: Offsets,
    ) -> None:
        state = [*caches, *carried]
        self._steps = _with_early_copies(steps_for(state, steps), slots_of(carried))
        own_offsets, self._lane_size = lay_out(self._steps, [position, ids], elsewhere=set(slots_of(state)))
        self._tape = instructions(self._steps, in_lane=own_offsets, in_state=offsets)
        self._token_index = offset_of(ids, own_offsets) // ids.dtype.itemsize
        ends = _ends_of_stretches(self._steps, slots_of(carried))
        self._ends = (ctypes.c_int64 * len(ends))(*ends)
        self._replay: Any = prompt_function()

        self.has_scan = sum(slot.size for slot in slots_of(carried)) > MOST_CARRIED_BYTES

    def read(self, lane_address: int, ids: Sequence[int]) -> None:
        """Read some tokens into a lane. That gives no logits."""
        program = (self._tape, self._ends, len(self._ends), self._lane_size, self._token_index)
        if self._replay(*program, lane_address, (ctypes.c_int64 * len(ids))(*ids), len(ids), torch.get_num_threads()):
            raise IndexError(OUT_OF_RANGE)


def _with_early_copies(steps: list[Step], carried: list[Slot]) -> list[Step]:
    """Move each copy of a result to just after the last step it has to follow. A tape copies its state at its end."""
    moved: list[tuple[Step, set[Slot], set[Slot]]] = []
    for step in steps:
        writes = set(slots_of(step.outputs))
        uses = writes.union(slots_of(step.inputs))
        place = len(moved)
        reads_a_result = any(slot not in carried for slot in slots_of(step.inputs))
        if isinstance(step, Native) and step.name == "COPY" and reads_a_result:
            for _, earlier_writes, earlier_uses in reversed(moved):
                if earlier_writes & uses or earlier_uses & writes:
                    break
                place -= 1
        moved.insert(place, (step, writes, uses))
    return [step for step, _, _ in moved]


def _ends_of_stretches(steps: list[Step], carried: list[Slot]) -> list[int]:
    """Cut the steps into stretches, of which every second is to be taken in turn. The first may be empty."""
    uses = [slots_of([*step.outputs, *step.inputs]) for step in steps]
    in_turn: set[int] = set()
    for slot in carried:
        if users := [index for index, slots in enumerate(uses) if slot in slots]:
            in_turn.update(range(users[0], users[-1] + 1))
    changes = [index for index in range(len(steps)) if (index in in_turn) != (index - 1 in in_turn)]
    return [*changes, len(steps)]
