"""Reading and checking what the layers of one loop share: weights, or caches."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from nightloop.models.fields import SettingError, at, read_list, read_object
from nightloop.models.selectors import select
from nightloop.models.setting import Groups, Item
from nightloop.models.specs import MECHANISMS
from nightloop.models.specs.frame import CACHE_SHARES, MAX_LAYERS, WEIGHT_SHARES

Slots = Mapping[str, tuple[Item, ...]]
SLOT_OF = {resource: slot for slot, resource in WEIGHT_SHARES.items()} | dict.fromkeys(CACHE_SHARES, "A")


def read_share(
    document: object, path: str, slots: Slots, execution: Sequence[int], share_weights: bool
) -> dict[str, Groups]:
    """In each group the producer comes first."""
    share = _groups_by_item(slots) if share_weights else {}
    for resource, written in read_object(document, path, SLOT_OF).items():
        if share_weights and resource not in CACHE_SHARES:
            raise SettingError(at(path, resource), "not allowed beside share_weights", "Keep one of the two.")
        if SLOT_OF[resource] not in slots:
            raise SettingError(at(path, resource), "the loop has no M item", "Remove it.")
        share[resource] = _read_groups(written, at(path, resource), resource, slots[SLOT_OF[resource]], execution)
    return _without_idle_index_keys(share, at(path, "index_k"))


def _read_groups(document: object, path: str, resource: str, items: Sequence[Item], execution: Sequence[int]) -> Groups:
    groups: list[tuple[int, ...]] = []
    for index, written in enumerate(read_list(document, path, MAX_LAYERS)):
        group_path = f"{path}[{index}]"
        producer, *consumers = layers = select(written, len(items), group_path)
        if not consumers:
            raise SettingError(group_path, "a group needs two layers or more", "Write groups as in [[1, 3]].")
        if (first := min(layers, key=execution.index)) != producer:
            rule = f"layer {first} would run before its producer, layer {producer}"
            raise SettingError(group_path, rule, "Name the layer that runs first, first.")
        if taken := [layer for layer in layers if any(layer in group for group in groups)]:
            raise SettingError(group_path, f"layer {taken[0]} is in an earlier group", "Join the two groups.")
        for consumer in consumers:
            if difference := _difference(resource, items[producer - 1], items[consumer - 1]):
                mend = _who_has(resource) if difference == "type" else "Make them agree, or take one out."
                raise SettingError(
                    group_path, f"layers {producer} and {consumer} cannot share it: see their {difference}", mend
                )
        groups.append(tuple(layers))
    return tuple(groups)


def _difference(resource: str, one: Item, other: Item) -> str | None:
    """The name of something that keeps the two from sharing."""
    if resource in CACHE_SHARES:
        layouts = {resource in item.spec.caches and item.spec.cache_layout(resource) for item in (one, other)}
        if len(layouts) > 1 or False in layouts:
            return "type"
        agreed: Sequence[str] = one.spec.caches[resource]
    elif one.type != other.type:
        return "type"
    elif one.norm != other.norm:
        return "norm"
    else:
        agreed = list(one.values)
    return next((name for name in agreed if one.values[name] != other.values[name]), None)


def _who_has(resource: str) -> str:
    types = [name for name, spec in MECHANISMS.items() if resource in spec.caches]
    return f"Name layers of one type{', from: ' + ', '.join(types) if types else ''}."


def _without_idle_index_keys(share: dict[str, Groups], path: str) -> dict[str, Groups]:
    """A layer that is handed its top-k has no indexer: it needs no index keys, and has none to give."""
    handed = {layer for group in share.get("topk", ()) for layer in group[1:]}
    groups = [(group[0], *(layer for layer in group[1:] if layer not in handed)) for group in share.pop("index_k", ())]
    groups = [group for group in groups if len(group) > 1]
    if keyless := [group[0] for group in groups if group[0] in handed]:
        rule = f"layer {keyless[0]} takes its topk from another layer, so it makes no index keys"
        raise SettingError(path, rule, "Name a producer that runs its own indexer.")
    return share | ({"index_k": tuple(groups)} if groups else {})


def _groups_by_item(slots: Slots) -> dict[str, Groups]:
    """What `share_weights` means: the layers that one written item serves are one group."""
    share = {}
    for slot, items in slots.items():
        served = defaultdict(list)
        for layer, item in enumerate(items, 1):
            served[item.path].append(layer)
        if groups := tuple(tuple(layers) for layers in served.values() if len(layers) > 1):
            share[WEIGHT_SHARES[slot]] = groups
    return share
