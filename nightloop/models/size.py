"""How large a setting is, worked out from its specs alone: nothing is allocated."""

from dataclasses import dataclass
from math import prod

from nightloop.models.setting import Item, Loop, Setting, TimeLoop
from nightloop.models.specs.base import Shapes, linear, norm
from nightloop.models.specs.frame import WEIGHT_SHARES


@dataclass(frozen=True)
class Size:
    parameters: int
    flops: int
    """Per token, forward."""
    activations: int
    """Numbers per token that training keeps for the backward pass, roughly."""


def size(setting: Setting, length: int) -> Size:
    root = setting.root
    width, vocabulary = root["d_model"], root["vocab_size"]
    parameters = _count(_frame_shapes(setting))
    flops = 2 * width * (vocabulary + width * setting.head["transform"])
    activations = 3 * vocabulary + 4 * width
    for loop in setting.loops:
        for item in _owners(loop):
            parameters += _count(item.spec.shapes({**root, **item.values}) | norm("norm", item.norm, width))
        for item in loop.items:
            values = {**root, **item.values}
            flops += item.spec.flops(values, length)
            activations += item.spec.activations(values, length) + 4 * width
    return Size(parameters, flops, activations)


def _count(shapes: Shapes) -> int:
    return sum(map(prod, shapes.values()))


def _owners(loop: Loop) -> list[Item]:
    """The items that have parameters of their own."""
    if isinstance(loop, TimeLoop):
        return loop.items
    return [
        item
        for slot, items in loop.slots.items()
        for layer, item in enumerate(items, 1)
        if loop.producer(WEIGHT_SHARES[slot], layer) == layer
    ]


def _frame_shapes(setting: Setting) -> Shapes:
    root, head = setting.root, setting.head
    width, vocabulary = root["d_model"], root["vocab_size"]
    shapes: Shapes = {"tokens": (vocabulary, width)}
    if root["positions"] == "learned":
        shapes["positions"] = (root["max_len"], width)
    if head["transform"]:
        shapes |= linear("transform", width, width, head["bias"])
    shapes |= linear("logits", width, vocabulary, head["bias"])
    if head["tie_embedding"]:
        del shapes["logits.weight"]
    return shapes | norm("embed_norm", root["embed_norm"], width) | norm("head_norm", head["norm"], width)
