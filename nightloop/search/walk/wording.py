"""The difference between two settings, in words and in the walk's names.

It is read from the two settings, and not from the steps between them. So steps that undo each other leave no trace.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from nightloop.models.fields import Fields, Values, without_defaults
from nightloop.models.setting import Item, LayerLoop, Loop, Operation, Setting
from nightloop.models.specs.frame import EXTRAS, LM_HEAD, ROOT, WEIGHT_SHARES
from nightloop.search.walk.draft import Draft, Stack
from nightloop.search.walk.names import listed_default
from nightloop.search.walk.sites import spell, spell_part


class _Side(NamedTuple):
    """One loop of one of the two settings."""

    loop: Loop
    stack: Stack
    root: Values

    def items(self, slot: str) -> Sequence[Item]:
        """What fills the slot, layer by layer."""
        if isinstance(self.loop, LayerLoop):
            return self.loop.slots.get(slot, ())
        return self.loop.items

    def spell(self, item: Item) -> str:
        return spell_part({"type": item.type, "fields": item.fields(self.root)})


def setting_edit(before: Setting, after: Setting) -> list[str]:
    """What leads from one setting to the other, as in `d_model 96 -> 64` or `attention.window 0 -> 32 in layer 2`."""
    words = list(_field_edits("root", ROOT, before.root, after.root))
    words += _field_edits("lm_head", LM_HEAD, {**before.root, **before.head}, {**after.root, **after.head})
    words += _forward_edits(_sides(before), _sides(after))
    return _with_one_norm(words)


def _with_one_norm(words: list[str]) -> list[str]:
    """The words, in which the same edit of the norm in both slots is one edit of `norm`."""
    in_both = [edit[2:] for edit in words if edit.startswith("A.norm ") and f"M.{edit[2:]}" in words]
    return [edit for edit in words if edit[2:] not in in_both] + in_both


def _edit(name: str, before: Any, after: Any) -> str:
    return f"{name.removeprefix('root.')} {spell(before)} -> {spell(after)}"


def _field_edits(owner: str, fields: Fields, before: Values, after: Values) -> Iterator[str]:
    """The fields whose values differ, but for those that merely follow another, as a head's width follows d_model."""
    stated_before = without_defaults(before, fields, {})
    stated_after = without_defaults(after, fields, {})
    for key, field in fields.items():
        old = stated_before.get(key, listed_default(field))
        new = stated_after.get(key, listed_default(field))
        if old != new and before[key] != after[key]:
            yield _edit(f"{owner}.{key}", old, new)


def _item_edits(old: _Side, new: _Side, before: Item, after: Item) -> Iterator[str]:
    """The edits of the fields of a mechanism that both sides have."""
    return _field_edits(before.type, before.spec.fields, {**old.root, **before.values}, {**new.root, **after.values})


def _sides(setting: Setting) -> list[_Side]:
    stacks = Draft.of(setting).stacks
    return [_Side(loop, stack, setting.root) for loop, stack in zip(setting.loops, stacks, strict=True)]


def _forward_edits(old: list[_Side], new: list[_Side]) -> Iterator[str]:
    """The loops that are dropped and added, and the edits of those that stay."""
    matcher = SequenceMatcher(a=[_kind(side) for side in old], b=[_kind(side) for side in new])
    for tag, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        if tag == "equal":
            for index, before in enumerate(old[old_start:old_end], start=new_start):
                place = f" of loop {index + 1}" if len(new) > 1 else ""
                yield from (words + place for words in _loop_edits(before, new[index]))
            continue
        for index in range(old_start, old_end):
            yield f"forward.loops without {_spell_loop(old[index])} as loop {index + 1}"
        for index in range(new_start, new_end):
            yield f"forward.loops with {_spell_loop(new[index])} as loop {index + 1}"


def _kind(side: _Side) -> str:
    """What two loops must have in common for one to be an edit of the other."""
    if isinstance(side.loop, Operation):
        return side.loop.item.type
    return type(side.loop).__name__


def _spell_loop(side: _Side) -> str:
    parts = " and ".join(dict.fromkeys(map(side.spell, side.loop.items)))
    if side.stack.depth == 1:
        return parts
    return f"{side.stack.depth} layers of {parts}"


def _loop_edits(old: _Side, new: _Side) -> Iterator[str]:
    if old.stack.depth != new.stack.depth:
        name = "layer_loop.iteration" if new.stack.layered else "time_loop.cells"
        yield _edit(name, old.stack.depth, new.stack.depth)
    for slot in {**old.stack.slots, **new.stack.slots}:
        yield from _slot_edits(old, new, slot)
    if isinstance(old.loop, LayerLoop) and isinstance(new.loop, LayerLoop):
        yield from _connection_edits(old, new)
        yield from _attachment_edits(old, new)


def _slot_edits(old: _Side, new: _Side, slot: str) -> Iterator[str]:
    """Each edit of a slot once, with its layers unless it is in all. An added layer is compared with the commonest."""
    before = list(old.items(slot))
    after = new.items(slot)
    if not (before and after):
        old_type = old.spell(before[0]) if before else "none"
        yield _edit(f"{slot}.type", old_type, " and ".join(dict.fromkeys(map(new.spell, after))) or "none")
        return
    before += [max(before, key=before.count)] * (len(after) - len(before))

    layers_of: dict[str, list[int]] = defaultdict(list)
    for layer, (old_item, new_item) in enumerate(zip(before, after, strict=False), start=1):
        if old_item.type == new_item.type:
            edits = list(_item_edits(old, new, old_item, new_item))
        else:
            edits = [_edit(f"{slot}.type", old_item.type, new.spell(new_item))]
        if old_item.norm != new_item.norm:
            edits.append(_edit(f"{slot}.norm", old_item.norm, new_item.norm))
        for words in edits:
            layers_of[words].append(layer)

    for words, layers in layers_of.items():
        if len(layers) == len(after):
            yield words
        else:
            noun = "layers" if len(layers) > 1 else "layer"
            yield f"{words} in {noun} {','.join(map(str, layers))}"


def _connection_edits(old: _Side, new: _Side) -> Iterator[str]:
    """The edits of the residual, the sharing and the repeats, but for those that merely follow the depth."""
    assert isinstance(old.loop, LayerLoop)
    assert isinstance(new.loop, LayerLoop)
    residual = old.loop.residual["type"]
    if residual == new.loop.residual["type"]:
        fields = old.loop.residual_spec.fields
        yield from _field_edits(residual, fields, {**old.root, **old.loop.residual}, {**new.root, **new.loop.residual})
    else:
        yield _edit("layer_loop.residual", residual, spell_part(new.stack.residual))

    before = old.stack.resized(new.stack.slots)
    after = new.stack
    resources = sorted({*before.share, *after.share})
    if before.shares_weights != after.shares_weights and after.sharing_weights(after.shares_weights) == after:
        yield _edit("layer_loop.share_weights", before.shares_weights, after.shares_weights)
        resources = [resource for resource in resources if resource not in WEIGHT_SHARES.values()]
    for resource in resources:
        if before.share.get(resource, ()) != after.share.get(resource, ()):
            yield _edit(f"share.{resource}", before.share.get(resource, ()), after.share.get(resource, ()))
    if before.execution != after.execution:
        yield _edit("layer_loop.execution", old.stack.execution, after.execution)
    if before.untied != after.untied:
        yield _edit("layer_loop.repeat_untie", before.untied, after.untied)


def _attachment_edits(old: _Side, new: _Side) -> Iterator[str]:
    """The edits of the over-encoding and the extras."""
    for name in ("over-encoding", *EXTRAS):
        before = _attachment(old, name)
        after = _attachment(new, name)
        if before and after:
            yield from _item_edits(old, new, before, after)
        elif before:
            yield _edit(f"layer_loop.{name}", True, False)
        elif after:
            yield _edit(f"layer_loop.{name}", False, new.spell(after))

    if new.stack.injection:
        places = old.stack.injection["layers"] if old.stack.injection else []
        if places != new.stack.injection["layers"]:
            yield _edit("over-encoding.layers", places, new.stack.injection["layers"])


def _attachment(side: _Side, name: str) -> Item | None:
    assert isinstance(side.loop, LayerLoop)
    if name == "over-encoding" and side.loop.injection:
        return side.loop.injection.item
    return side.loop.extras.get(name)
