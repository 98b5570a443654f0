"""Reading a layer_loop's selection table and a time_loop's cells."""

from collections.abc import Sequence

from nightloop.models.fields import Choice, SettingError, Values, at, read_fields, read_list, read_object
from nightloop.models.selectors import select
from nightloop.models.setting import Item, LayerLoop, Loop, TimeLoop
from nightloop.models.sharing import groups_by_item, read_share
from nightloop.models.specs import MECHANISMS
from nightloop.models.specs.frame import LAYER_LOOP, MAX_ITEMS, NORM


def read_layer_loop(document: object, path: str, root: Values, norm: str) -> LayerLoop:
    written = read_object(document, path, [*LAYER_LOOP, "norm", "share", "body"])
    values = read_fields(written, LAYER_LOOP, path, root)
    norm = NORM.read(written.get("norm", norm), at(path, "norm"))
    slots = _read_table(written.get("body"), at(path, "body"), values["iteration"], root, norm)
    share = read_share(written.get("share", {}), at(path, "share"), slots, values["share_weights"])
    if values["share_weights"]:
        share |= groups_by_item(slots)
    return LayerLoop(slots, share)


def _read_table(body: object, path: str, depth: int, root: Values, norm: str) -> dict[str, tuple[Item, ...]]:
    defaults: dict[str, Item] = {}
    replaced: dict[tuple[str, int], Item] = {}
    for index, entry in enumerate(read_list(body, path, 2 * MAX_ITEMS)):
        item, written = _read_item(entry, f"{path}[{index}]", ("A", "M"), root, norm)
        slot, layers_path = item.spec.slot, at(item.path, "layers")
        if slot == "A" and "M" in defaults:
            raise SettingError(item.path, "an A item follows an M item", "List all A items first.")
        if slot not in defaults:
            if "layers" in written:
                raise SettingError(layers_path, f"the first {slot} item serves every layer", "Remove layers.")
            defaults[slot] = item
            continue
        if "layers" not in written:
            rule = f"missing: a second {slot} item replaces the first in some layers"
            raise SettingError(layers_path, rule, 'Say which, as in "layers": [2].')
        for layer in select(written["layers"], depth, layers_path):
            if other := replaced.get((slot, layer)):
                raise SettingError(layers_path, f"layer {layer} is taken by {other.path}", "Name it once.")
            replaced[slot, layer] = item
    for needed, example in {"A": "attention", "M": "mlp"}.items():
        if needed not in defaults:
            raise SettingError(path, f"has no {needed} item", f"Add one, such as {example}.")
    return {
        slot: tuple(replaced.get((slot, layer), default) for layer in range(1, depth + 1))
        for slot, default in defaults.items()
    }


def read_time_loop(document: object, path: str, root: Values) -> TimeLoop:
    body = read_list(read_object(document, path, ["body"]).get("body"), at(path, "body"), MAX_ITEMS)
    return TimeLoop(
        [_read_item(cell, f"{path}.body[{index}]", ("cell",), root, "none")[0] for index, cell in enumerate(body)]
    )


def _read_item(entry: object, path: str, slots: Sequence[str], root: Values, norm: str) -> tuple[Item, Values]:
    types = Choice("the mechanism", domain=tuple(name for name, spec in MECHANISMS.items() if spec.slot in slots))
    name = read_fields(read_object(entry, path), {"type": types}, path, root)["type"]
    spec = MECHANISMS[name]
    written = read_object(entry, path, ["type", *spec.fields, "norm", *([] if "cell" in slots else ["layers"])])
    values = read_fields(written, spec.fields, path, root)
    spec.check({**root, **values}, path)
    if "norm" in written:
        norm = NORM.read(written["norm"], at(path, "norm"))
    return Item(name, values, norm, path), written


def joined(loops: list[Loop]) -> tuple[Loop, ...]:
    """Neighbouring loops of one kind as one loop, because that is the same model."""
    result: list[Loop] = []
    for loop in loops:
        match result[-1:], loop:
            case [TimeLoop() as first], TimeLoop():
                result[-1] = TimeLoop(first.items + loop.items)
            case [LayerLoop() as first], LayerLoop():
                result[-1] = _concatenated(first, loop)
            case _:
                result.append(loop)
    for loop in result:
        if _longest_body(loop) > MAX_ITEMS:
            rule = f"a slot has over {MAX_ITEMS} items (neighbouring loops count as one)"
            raise SettingError("forward", rule, "Use fewer different items.")
    return tuple(result)


def _concatenated(first: LayerLoop, second: LayerLoop) -> LayerLoop:
    share = dict(first.share)
    for resource, groups in second.share.items():
        shifted = tuple(tuple(layer + first.depth for layer in group) for group in groups)
        share[resource] = share.get(resource, ()) + shifted
    return LayerLoop({slot: items + second.slots[slot] for slot, items in first.slots.items()}, share)


def _longest_body(loop: Loop) -> int:
    if isinstance(loop, TimeLoop):
        return len(loop.items)
    return max(len({item.path for item in items}) for items in loop.slots.values())
