"""The sites that add and remove things: the loops of a setting, and the layers of a loop."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TypedDict

from nightloop.models.specs.frame import NORM
from nightloop.search.walk.distributions import Categorical, Distribution, Independent, Mixture, always, any_of
from nightloop.search.walk.draft import Draft, Part, Stack
from nightloop.search.walk.editor import Editor
from nightloop.search.walk.sites import Site

ODD_LAYER = 0.03
"""How often an added layer is not like the commonest. Without these, an odd last layer could never be dropped."""
LOOP_SLOTS = (("A", "M"), ("cell",), ("operation",))
"""The slots of a new layer loop, of a new time loop, and of a lone operation."""


class LoopChange(TypedDict):
    """A value of the site `forward.loops`."""

    index: int
    parts: dict[str, Part]
    """For each slot, the part of a one-layer loop to insert at `index`. If there are none, that loop is removed."""


class LoopsEdit:
    """Adds a loop of one layer, or removes one."""

    NAME = "forward.loops"

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._stacks = editor.draft.stacks
        counts = editor.domains.others(self.NAME, len(self._stacks))
        self._removals: list[int] = []
        self._additions: list[tuple[int, tuple[str, ...]]] = []
        if len(self._stacks) - 1 in counts:
            self._removals = [index for index, stack in enumerate(self._stacks) if stack.depth == 1]
        if len(self._stacks) + 1 in counts:
            self._additions = list(self._possible_additions())

    def site(self) -> Site:
        return Site(
            name=self.NAME,
            current=len(self._stacks),
            editable=bool(self._removals or self._additions),
            make_distribution=self._distribution,
            apply=self._apply,
            values_towards=self._values_towards,
        )

    def _possible_additions(self) -> Iterator[tuple[int, tuple[str, ...]]]:
        """Each index, with the slots of a loop that may go there. Only an operation may go beside its own kind."""
        for index in range(len(self._stacks) + 1):
            neighbours = self._stacks[max(0, index - 1) : index + 1]
            for slots in LOOP_SLOTS:
                is_beside_its_kind = any(slots[0] in neighbour.slots for neighbour in neighbours)
                if is_beside_its_kind and slots != ("operation",):
                    continue
                if all(self._editor.types(slot) for slot in slots):
                    yield index, slots

    def _distribution(self) -> Distribution:
        removals = [self._change_at(index, slots=()) for index in self._removals]
        additions = [self._change_at(index, slots) for index, slots in self._additions]
        return any_of(removals + additions)

    def _change_at(self, index: int, slots: tuple[str, ...]) -> Distribution:
        parts = {slot: self._new_part(slot) for slot in slots}
        return Independent({"index": always(index), "parts": Independent(parts)})

    def _new_part(self, slot: str) -> Distribution:
        norm = NORM.default if slot in ("A", "M") else "none"
        return self._editor.new_part(slot, self._editor.types(slot), like={"fields": {}, "norm": norm})

    def _apply(self, change: LoopChange) -> Draft:
        stacks = list(self._stacks)
        if change["parts"]:
            stacks.insert(change["index"], Stack(slots={slot: (part,) for slot, part in change["parts"].items()}))
        else:
            del stacks[change["index"]]
        return replace(self._editor.draft, stacks=tuple(stacks))

    def _values_towards(self, target: Draft) -> Iterator[LoopChange]:
        for index in self._removals:
            yield LoopChange(index=index, parts={})
        for index, stack in enumerate(target.stacks):
            yield LoopChange(index=index, parts={slot: parts[0] for slot, parts in stack.slots.items()})


class DepthChange(TypedDict):
    """A value of the sites `layer_loop.iteration` and `time_loop.cells`."""

    depth: int
    added: dict[tuple[str, int], Part]
    """The part for each slot of each layer that is added, by the slot and the layer's number."""


class DepthEdit:
    """Adds layers at the end of one loop, or drops some there."""

    def __init__(self, editor: Editor, index: int) -> None:
        self._editor = editor
        self._index = index
        self._stack = editor.draft.stacks[index]
        self._name = "layer_loop.iteration" if self._stack.layered else "time_loop.cells"
        self._other_depths = editor.domains.others(self._name, self._stack.depth)

    def site(self) -> Site:
        return Site(
            name=self._name,
            current=self._stack.depth,
            editable=bool(self._other_depths),
            make_distribution=self._distribution,
            apply=self._apply,
            values_towards=self._values_towards,
        )

    def _new_places(self, depth: int) -> Iterator[tuple[str, int]]:
        """The slot and the layer of each part that this depth adds."""
        for slot in self._stack.slots:
            for layer in range(self._stack.depth + 1, depth + 1):
                yield slot, layer

    def _distribution(self) -> Distribution:
        new_parts = {slot: self._new_part(slot) for slot in self._stack.slots}
        by_depth = []
        for depth in self._other_depths:
            added = {(slot, layer): new_parts[slot] for slot, layer in self._new_places(depth)}
            by_depth.append(Independent({"depth": always(depth), "added": Independent(added)}))
        return any_of(by_depth)

    def _new_part(self, slot: str) -> Distribution:
        commonest = self._stack.commonest_part(slot)
        if f"{slot}.override" in self._editor.domains.fixed:
            return always(commonest)
        odd = self._editor.replacement_part(self._index, slot, commonest)
        return Mixture(Categorical([always(commonest), odd], [1 - ODD_LAYER, ODD_LAYER]))

    def _apply(self, change: DepthChange) -> Draft:
        slots = {slot: parts[: change["depth"]] for slot, parts in self._stack.slots.items()}
        for (slot, _), part in change["added"].items():
            slots[slot] += (part,)
        return self._editor.draft.with_stack(self._index, self._stack.resized(slots))

    def _values_towards(self, target: Draft) -> Iterator[DepthChange]:
        for stack in target.stacks:
            places = list(self._new_places(stack.depth))
            # This comes first, so that a graft takes the depth alone.
            more_of_the_same = {(slot, layer): self._stack.commonest_part(slot) for slot, layer in places}
            yield DepthChange(depth=stack.depth, added=more_of_the_same)
            if stack.slots.keys() == self._stack.slots.keys():
                added = {(slot, layer): stack.slots[slot][layer - 1] for slot, layer in places}
                yield DepthChange(depth=stack.depth, added=added)
