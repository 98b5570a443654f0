"""The sites of how a layer loop is connected: its residual, sharing, repeats, over-encoding and extras."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from nightloop.models.fields import Values
from nightloop.models.layout import matrices, positions
from nightloop.models.setting import Groups, Loop
from nightloop.models.sharing import SLOT_OF
from nightloop.models.specs import MECHANISMS
from nightloop.models.specs.frame import CACHE_SHARES, EXTRAS
from nightloop.search.walk.distributions import Distribution, Independent, Subset, always, any_of
from nightloop.search.walk.draft import Draft, Part, Stack
from nightloop.search.walk.editor import Editor
from nightloop.search.walk.sites import Site, listed_site


def connection_sites(editor: Editor, index: int, loop: Loop) -> Iterator[Site]:
    """The sites of the layer loop at `index`, which is `loop` in its parsed form."""
    yield from _residual_sites(editor, index)
    yield from _sharing_sites(editor, index)
    yield _repeats_site(editor, index)
    yield from _untying_sites(editor, index, loop)
    yield from _over_encoding_sites(editor, index)
    for extra in EXTRAS:
        yield from _extra_sites(editor, index, extra)


def _residual_sites(editor: Editor, index: int) -> Iterator[Site]:
    """The site of the residual's type, which is drawn with all its fields, and the sites of those fields."""
    name = "layer_loop.residual"
    residual = editor.draft.stacks[index].residual
    other_types = editor.domains.others(name, residual["type"])

    def apply(new: Values) -> Draft:
        return editor.draft.with_stack_fields(index, residual=new)

    def residual_of_type(new_type: str) -> Distribution:
        return Independent({"type": always(new_type), "fields": editor.new_fields(new_type)})

    yield Site(
        name=name,
        current=residual["type"],
        editable=bool(other_types),
        make_distribution=lambda: any_of([residual_of_type(new_type) for new_type in other_types]),
        apply=apply,
        values_towards=lambda target: [stack.residual for stack in target.stacks],
    )
    yield from editor.field_sites(
        residual["type"], residual["fields"], lambda fields: apply({**residual, "fields": fields})
    )


def _sharing_sites(editor: Editor, index: int) -> Iterator[Site]:
    """The site that shares all weights or none, and for each resource a site that regroups one layer."""
    draft = editor.draft
    stack = draft.stacks[index]
    if stack.depth == 1:
        return

    def share_weights(shared: bool) -> Draft:
        return draft.with_stack(index, stack.sharing_weights(shared))

    def regroup(resource: str, groups: Groups) -> Draft:
        return draft.with_stack_fields(index, share={**stack.share, resource: groups})

    yield editor.choice_site("layer_loop.share_weights", stack.shares_weights, share_weights)
    for resource, slot in SLOT_OF.items():
        name = f"share.{resource}"
        if slot in stack.slots and name not in editor.domains.fixed:
            groups = stack.share.get(resource, ())
            yield listed_site(name, groups, list(_regroupings(stack, resource)), partial(regroup, resource))


def _regroupings(stack: Stack, resource: str) -> Iterator[Groups]:
    """Each grouping in which one layer has left its group, or has joined that of an earlier layer.

    A group's first layer produces the resource for the others, so it stays. A layer in no group is its own producer.
    """
    groups = stack.share.get(resource, ())
    parts = stack.slots[SLOT_OF[resource]]
    layers = range(1, stack.depth + 1)
    producer_of = {layer: layer for layer in layers}
    for group in groups:
        producer_of |= dict.fromkeys(group, group[0])
    first_of_a_group = {group[0] for group in groups}

    for layer in layers:
        if layer in first_of_a_group:
            continue
        for earlier in range(1, layer):
            is_another_producer = producer_of[earlier] == earlier and earlier != producer_of[layer]
            if is_another_producer and _can_share(resource, parts[earlier - 1], parts[layer - 1]):
                yield _groups_of(producer_of | {layer: earlier})
        if producer_of[layer] != layer:
            yield _groups_of(producer_of | {layer: layer})


def _can_share(resource: str, first: Part, second: Part) -> bool:
    """Whether two parts can share a resource: a cache if both have it, and weights only if they are the same part."""
    if resource in CACHE_SHARES:
        return all(resource in MECHANISMS[part["type"]].caches for part in (first, second))
    return first == second


def _groups_of(producer_of: dict[int, int]) -> Groups:
    """The groups of two or more layers that have the same producer, in the order of their producers."""
    members: dict[int, list[int]] = {layer: [] for layer in producer_of}
    for layer, producer in producer_of.items():
        members[producer].append(layer)
    return tuple(tuple(group) for group in members.values() if len(group) > 1)


def _repeats_site(editor: Editor, index: int) -> Site:
    """The site that adds or removes one repeated run of a layer. A value is the new order of execution."""
    name = "layer_loop.repeats"
    stack = editor.draft.stacks[index]
    order = stack.execution
    repeats = len(order) - stack.depth
    other_counts = editor.domains.others(name, repeats)

    orders: set[tuple[int, ...]] = set()
    for position, layer in enumerate(order):
        before = order[:position]
        after = order[position + 1 :]
        if repeats + 1 in other_counts:  # any layer that has run by now may run again next
            orders |= {(*before, layer, repeated, *after) for repeated in (*before, layer)}
        if repeats - 1 in other_counts and layer in before:
            orders.add(before + after)

    return listed_site(name, repeats, sorted(orders), lambda new: editor.draft.with_stack_fields(index, execution=new))


def _untying_sites(editor: Editor, index: int, loop: Loop) -> Iterator[Site]:
    """If any layer is repeated, the site that gives the repeats one matrix of their own, or takes one away."""
    name = "layer_loop.repeat_untie"
    stack = editor.draft.stacks[index]
    if len(stack.execution) == stack.depth or name in editor.domains.fixed:
        return
    matrix_names: set[str] = set()
    for position in positions(loop, editor.root):
        if position.repeats:
            matrix_names.update(matrices(position, editor.root).values())
    others = _toggles(stack.untied, sorted(matrix_names))
    yield listed_site(name, stack.untied, others, lambda new: editor.draft.with_stack_fields(index, untied=new))


def _over_encoding_sites(editor: Editor, index: int) -> Iterator[Site]:
    """The site that adds or removes the over-encoding and, if there is one, the sites of its fields and its places."""
    owner = "over-encoding"
    name = f"layer_loop.{owner}"
    stack = editor.draft.stacks[index]
    injection = stack.injection
    sublayers = len(stack.execution) * len(stack.slots)

    def apply(new: Values | None) -> Draft:
        return editor.draft.with_stack_fields(index, injection=new)

    def make_distribution() -> Distribution:
        if injection:
            return always(None)
        return Independent({"fields": editor.new_fields(owner), "layers": Subset(sublayers)})

    yield Site(
        name=name,
        current=bool(injection),
        editable=bool(editor.domains.others(name, bool(injection))),
        make_distribution=make_distribution,
        apply=apply,
        values_towards=lambda target: [other.injection for other in target.stacks],
    )
    if not injection:
        return
    yield from editor.field_sites(owner, injection["fields"], lambda fields: apply({**injection, "fields": fields}))
    if f"{owner}.layers" not in editor.domains.fixed:
        yield listed_site(
            f"{owner}.layers",
            injection["layers"],
            _toggles(injection["layers"], range(1, sublayers + 1)),
            lambda layers: apply({**injection, "layers": list(layers)}),
        )


def _extra_sites(editor: Editor, index: int, extra: str) -> Iterator[Site]:
    """The site that adds or removes an extra, whose value is its fields or None, and the sites of those fields."""
    name = f"layer_loop.{extra}"
    extras = editor.draft.stacks[index].extras
    fields = extras.get(extra)
    is_present = fields is not None

    def apply(new: Values | None) -> Draft:
        return editor.draft.with_stack_fields(index, extras={**extras, extra: new})

    def make_distribution() -> Distribution:
        if is_present:
            return always(None)
        return editor.new_fields(extra)

    def values_towards(target: Draft) -> list[Values | None]:
        if is_present:
            return [None]
        return [stack.extras[extra] for stack in target.stacks if extra in stack.extras]

    yield Site(
        name=name,
        current=is_present,
        editable=bool(editor.domains.others(name, is_present)),
        make_distribution=make_distribution,
        apply=apply,
        values_towards=values_towards,
    )
    if fields is not None:
        yield from editor.field_sites(extra, fields, apply)


def _toggles(members: Sequence[Any], possible: Sequence[Any]) -> list[tuple[Any, ...]]:
    """Each set that differs from `members` by one of the `possible` items, which is added or removed."""
    return [tuple(sorted(set(members) ^ {item})) for item in possible]
