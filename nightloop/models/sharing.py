"""Reading and checking what the layers of one loop share."""

from collections import defaultdict
from collections.abc import Mapping

from nightloop.models.fields import SettingError, at, read_list, read_object
from nightloop.models.selectors import select
from nightloop.models.setting import Groups, Item
from nightloop.models.specs.frame import MAX_LAYERS, WEIGHT_SHARES

Slots = Mapping[str, tuple[Item, ...]]


def read_share(document: object, path: str, slots: Slots, share_weights: bool) -> dict[str, Groups]:
    written = read_object(document, path, WEIGHT_SHARES.values())
    share = {}
    for slot, resource in WEIGHT_SHARES.items():
        if resource not in written:
            continue
        if share_weights:
            raise SettingError(at(path, resource), "not allowed beside share_weights", "Keep one of the two.")
        share[resource] = _read_groups(written[resource], at(path, resource), slots[slot])
    return share


def _read_groups(document: object, path: str, items: tuple[Item, ...]) -> Groups:
    groups: list[tuple[int, ...]] = []
    for index, written in enumerate(read_list(document, path, MAX_LAYERS)):
        group_path = f"{path}[{index}]"
        producer, *consumers = layers = select(written, len(items), group_path)
        if not consumers:
            raise SettingError(group_path, "a group needs two layers or more", "Write groups as in [[1, 3]].")
        if min(consumers) < producer:
            rule = f"layer {min(consumers)} would run before its producer, layer {producer}"
            raise SettingError(group_path, rule, "Name the earliest layer first.")
        if taken := [layer for layer in layers if any(layer in group for group in groups)]:
            raise SettingError(group_path, f"layer {taken[0]} is in an earlier group", "Join the two groups.")
        if unlike := [layer for layer in consumers if items[layer - 1] != items[producer - 1]]:
            rule = f"layers {producer} and {unlike[0]} differ in type, fields or norm"
            raise SettingError(group_path, rule, "Share weights only between equal items.")
        groups.append(tuple(sorted(layers)))
    return tuple(sorted(groups))


def groups_by_item(slots: Slots) -> dict[str, Groups]:
    """What `share_weights` means: the layers that one written item serves are one group."""
    share = {}
    for slot, items in slots.items():
        served = defaultdict(list)
        for layer, item in enumerate(items, 1):
            served[item.path].append(layer)
        if groups := tuple(tuple(layers) for layers in served.values() if len(layers) > 1):
            share[WEIGHT_SHARES[slot]] = groups
    return share
