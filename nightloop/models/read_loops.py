"""Reads the entries of `forward`: a layer_loop with its body, a time_loop with its cells, or a lone operation."""

from collections.abc import Sequence
from dataclasses import replace

from nightloop.models.fields import Choice, SettingError, Values, at, read_fields, read_list, read_object
from nightloop.models.normalise import in_order_of_execution
from nightloop.models.read_loop_options import (
    read_execution,
    read_extras,
    read_injection,
    read_keyed_item,
    read_residual,
    read_untied,
)
from nightloop.models.selectors import select
from nightloop.models.setting import Item, LayerLoop, Operation, Slots, TimeLoop
from nightloop.models.sharing import read_share
from nightloop.models.specs import MECHANISMS, mechanisms_in
from nightloop.models.specs.frame import EXTRAS, LAYER_LOOP, MAX_ITEMS, NORM

_OPTIONS = ("norm", "residual", "share", "execution", "repeat_untie", "over-encoding")
_LAYER_LOOP_KEYS = (*LAYER_LOOP, *_OPTIONS, "body", *EXTRAS)


def read_layer_loop(document: object, path: str, root: Values, inherited_norm: str) -> LayerLoop:
    written = read_object(document, path, _LAYER_LOOP_KEYS)
    values = read_fields(written, LAYER_LOOP, path, root)
    depth = values["iteration"]
    norm = NORM.read(written.get("norm", inherited_norm), at(path, "norm"))
    slots = _read_body(written.get("body"), at(path, "body"), depth, root, norm)
    execution = read_execution(written, path, depth)
    share = read_share(written.get("share", {}), at(path, "share"), slots, execution, values["share_weights"])
    residual = read_residual(written.get("residual", "standard"), at(path, "residual"), slots)

    # The remaining options are checked against the loop as it stands so far.
    loop = LayerLoop(slots=slots, share=share, execution=execution, residual=residual)
    loop = replace(loop, injection=read_injection(written, path, loop, root))
    loop = replace(loop, extras=read_extras(written, path, loop, root))
    loop = replace(loop, untied=read_untied(written, path, loop, root))
    return in_order_of_execution(loop)


def _read_body(body: object, path: str, depth: int, root: Values, norm: str) -> Slots:
    """Choose each layer's items. A slot's first item is its default, and later ones replace it in their `layers`."""
    defaults: dict[str, Item] = {}
    replacements: dict[tuple[str, int], Item] = {}
    for index, entry in enumerate(read_list(body, path, 2 * MAX_ITEMS)):
        item, written = _read_item(entry, f"{path}[{index}]", ("A", "M"), root, norm)
        slot = item.spec.slot
        layers_path = at(item.path, "layers")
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
            if (slot, layer) in replacements:
                rule = f"layer {layer} is taken by {replacements[slot, layer].path}"
                raise SettingError(layers_path, rule, "Name it once.")
            replacements[slot, layer] = item

    slots = {}
    for slot_name, default in defaults.items():
        slots[slot_name] = tuple(replacements.get((slot_name, layer), default) for layer in range(1, depth + 1))
    if "A" not in slots:
        raise SettingError(path, "has no A item", "Add one, such as attention.")
    if "M" not in slots and any(item.spec.needs_m for item in slots["A"]):
        raise SettingError(path, "has no M item, which only a loop of mamba may omit", "Add one, such as mlp.")
    return slots


def read_time_loop(document: object, path: str, root: Values) -> TimeLoop:
    written = read_object(document, path, ["body"])
    cells = []
    for index, entry in enumerate(read_list(written.get("body"), at(path, "body"), MAX_ITEMS)):
        cell, _ = _read_item(entry, f"{path}.body[{index}]", ("cell",), root, "none")
        cells.append(cell)
    return TimeLoop(cells)


def read_operation(kind: str, document: object, path: str, root: Values) -> Operation:
    return Operation(read_keyed_item(kind, document, path, root, MECHANISMS[kind].fixed_norm))


def _read_item(entry: object, path: str, slots: Sequence[str], root: Values, norm: str) -> tuple[Item, Values]:
    """Read a mechanism that fits one of these slots. Return it, and its keys as they are written."""
    fitting = mechanisms_in(*slots)
    types = Choice("the mechanism", domain=tuple(fitting))
    kind = read_fields(read_object(entry, path), {"type": types}, path, root)["type"]
    spec = fitting[kind]
    is_cell = spec.slot == "cell"
    keys = ["type", *spec.fields, "norm"]
    if not is_cell:
        keys.append("layers")
    written = read_object(entry, path, keys)
    values = read_fields(written, spec.fields, path, root)
    spec.check({**root, **values}, path)
    if "norm" in written:
        norm = NORM.read(written["norm"], at(path, "norm"))
    return Item(type=kind, values=values, norm=norm, path=path, is_cell=is_cell), written
