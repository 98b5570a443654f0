"""The sites of a setting's fields, and of the mechanisms that fill its slots. All follow from the field definitions."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from nightloop.models.specs import MECHANISMS
from nightloop.search.walk.distributions import Distribution, always, any_of
from nightloop.search.walk.draft import Draft, Part
from nightloop.search.walk.editor import Editor
from nightloop.search.walk.sites import Site, spell_part


def field_sites(editor: Editor) -> Iterator[Site]:
    """The sites of the root's fields and the head's, and of every part."""
    draft = editor.draft
    yield from editor.field_sites("root", draft.root, lambda root: replace(draft, root=root))
    yield from editor.field_sites("lm_head", draft.head, lambda head: replace(draft, head=head))

    # Where all layers have the same norm, one move can change it everywhere.
    norms = {part["norm"] for part in draft.parts("A") + draft.parts("M")}
    if len(norms) == 1:
        yield editor.choice_site("root.norm", norms.pop(), partial(_with_norm, draft))

    for index in range(len(draft.stacks)):
        yield from _stack_sites(editor, index)


def _with_norm(draft: Draft, norm: str) -> Draft:
    """The draft with this norm in every layer."""
    for index, stack in enumerate(draft.stacks):
        if not stack.layered:
            continue
        slots = {}
        for slot, parts in stack.slots.items():
            slots[slot] = tuple(part | {"norm": norm} for part in parts)
        draft = draft.with_stack_fields(index, slots=slots)
    return draft


def _stack_sites(editor: Editor, index: int) -> Iterator[Site]:
    stack = editor.draft.stacks[index]
    all_layers = tuple(range(1, stack.depth + 1))
    for slot in stack.slots:
        for part, layers in stack.distinct_parts(slot):
            yield from _part_sites(editor, index, slot, part, layers)
        if stack.depth > 1:
            for layer in all_layers:
                yield _override_site(editor, index, slot, layer)
    if list(stack.slots) == ["A"]:  # a layer loop without an M may gain one
        missing = {"type": "none", "fields": {}, "norm": stack.slots["A"][0]["norm"]}
        yield _type_site(editor, index, "M", missing, all_layers)


def _part_sites(editor: Editor, index: int, slot: str, part: Part, layers: tuple[int, ...]) -> Iterator[Site]:
    """The sites that edit a part in all the layers that have it: its fields, its norm and its type."""
    apply = partial(editor.draft.with_part, index, slot, layers)
    yield from editor.field_sites(part["type"], part["fields"], lambda fields: apply(part | {"fields": fields}))
    yield editor.choice_site(f"{slot}.norm", part["norm"], lambda norm: apply(part | {"norm": norm}))
    yield _type_site(editor, index, slot, part, layers)


def _type_site(editor: Editor, index: int, slot: str, part: Part, layers: tuple[int, ...]) -> Site:
    """The site that replaces a part by one of another type. A value is the new part, or None to empty the slot."""
    stack = editor.draft.stacks[index]
    name = f"{slot}.type"
    other_types = editor.domains.others(name, part["type"])
    # Only a whole slot can be emptied, and only if no A depends on it.
    is_needed = any(MECHANISMS[mixer["type"]].needs_m for mixer in stack.slots.get("A", ()))
    if len(layers) < stack.depth or is_needed:
        other_types = [other for other in other_types if other != "none"]

    def part_of_type(new_type: str) -> Distribution:
        if new_type == "none":
            return always(None)
        return editor.new_part(slot, [new_type], like=part)

    return Site(
        name=name,
        current=part["type"],
        editable=bool(other_types),
        make_distribution=lambda: any_of([part_of_type(new_type) for new_type in other_types]),
        apply=partial(editor.draft.with_part, index, slot, layers),
        values_towards=lambda target: [None, *target.parts(slot)],
    )


def _override_site(editor: Editor, index: int, slot: str, layer: int) -> Site:
    """The site that replaces the part of one layer alone. A value is the new part."""
    name = f"{slot}.override"
    part = editor.draft.stacks[index].slots[slot][layer - 1]
    return Site(
        name=name,
        current=spell_part(part),
        editable=name not in editor.domains.fixed,
        make_distribution=partial(editor.replacement_part, index, slot, part),
        apply=partial(editor.draft.with_part, index, slot, (layer,)),
        values_towards=lambda target: target.parts(slot),
    )
