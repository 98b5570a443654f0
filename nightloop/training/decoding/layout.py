"""Which steps are needed, where their slots lie in a lane, and the instructions that tell C so."""

import ctypes
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence

from nightloop.kernels.replay import CONSTANT, IN_LANE, IN_STATE, TYPES, Instruction, Operand, instruction_codes
from nightloop.training.decoding.tape import Callback, Native, Place, Slot

CACHE_LINE = 64
OUT_OF_RANGE = "A token or a position is out of the model's range."
Step = Native | Callback
Offsets = Mapping[Slot, int]


def slots_of(places: Sequence[Place | None]) -> list[Slot]:
    return [place.home for place in places if place and isinstance(place.home, Slot)]


def steps_for(wanted: Sequence[Place], steps: Sequence[Step]) -> list[Step]:
    """Leave out what the wanted places do not depend on, such as the statistics of training."""
    needed = set(slots_of(wanted))
    kept = []
    for step in reversed(steps):
        if needed.intersection(slots_of(step.outputs)):
            needed.update(slots_of(step.inputs))
            kept.append(step)
    return kept[::-1]


def lay_out(steps: Sequence[Step], first: list[Place], elsewhere: Container[Slot] = ()) -> tuple[Offsets, int]:
    """Give each slot's offset, and the size of a lane. Room is used again, so that a step stays in the cache."""
    uses = [slots_of(first), *(slots_of([*step.outputs, *step.inputs]) for step in steps)]
    last_use = {slot: index for index, slots in enumerate(uses) for slot in slots}
    offsets: dict[Slot, int] = {}
    free_by_size: dict[int, list[int]] = defaultdict(list)
    end = 0
    for index, slots in enumerate(uses):
        sizes = {slot: slot.size + -slot.size % CACHE_LINE for slot in slots if slot not in elsewhere}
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


def offset_of(place: Place, offsets: Offsets) -> int:
    """Say how many bytes into a lane a variable begins."""
    assert isinstance(place.home, Slot)
    return offsets[place.home] + place.offset * place.dtype.itemsize


def instructions(steps: Sequence[Step], in_lane: Offsets, in_state: Offsets) -> "ctypes.Array[Instruction]":
    """Lay out native steps for C. They point to the steps' constants, which have to be kept alive."""
    codes = instruction_codes()
    tape = (Instruction * len(steps))()
    for index, step in enumerate(steps):
        assert isinstance(step, Native)
        places = [*step.outputs, *step.inputs]
        *sizes, width = places[0].shape
        tape[index] = Instruction(
            code=codes[step.name],
            count=len(places),
            sizes=tuple(sizes),
            width=width,
            numbers=tuple(step.numbers),
            scalar=step.scalar,
            operands=tuple(_operand(place, in_lane, in_state) for place in places),
        )
    return tape


def _operand(place: Place, in_lane: Offsets, in_state: Offsets) -> Operand:
    itemsize = place.dtype.itemsize
    if not isinstance(place.home, Slot):
        home, address = CONSTANT, place.home.untyped_storage().data_ptr() + place.offset * itemsize
    elif place.home in in_lane:
        home, address = IN_LANE, offset_of(place, in_lane)
    else:
        home, address = IN_STATE, offset_of(place, in_state)
    *strides, step = place.strides
    return Operand(
        address=address,
        home=home,
        type=TYPES[place.dtype],
        strides=tuple(stride * itemsize for stride in strides),
        step=step,
    )
