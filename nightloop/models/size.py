"""How large a setting is, worked out from its specs alone: nothing is allocated."""

from dataclasses import dataclass
from math import prod

from nightloop.models.fields import Values
from nightloop.models.layout import Position, positions
from nightloop.models.setting import LayerLoop, Setting
from nightloop.models.specs.base import Shapes, linear, matrix_flops, norm


@dataclass(frozen=True)
class Size:
    parameters: int
    flops: int
    """Per token, forward."""
    activations: int
    """Numbers per token that training keeps for the backward pass, roughly."""

    def __add__(self, other: "Size") -> "Size":
        return Size(self.parameters + other.parameters, self.flops + other.flops, self.activations + other.activations)


def size(setting: Setting, length: int) -> Size:
    total = _frame_size(setting)
    for loop in setting.loops:
        total = sum(
            (position_size(position, setting.root, length) for position in positions(loop, setting.root)), total
        )
        if isinstance(loop, LayerLoop):
            spec, joined = (
                loop.residual_spec,
                ({**setting.root, **loop.residual}, len(loop.execution) * len(loop.slots)),
            )
            total += Size(spec.parameters(*joined), spec.flops(*joined), spec.activations(*joined))
    return total


def position_size(position: Position, root: Values, length: int) -> Size:
    """Shared parameters count where they are first used."""
    own = {name: shape for name, shape in position.shapes(root).items() if name not in position.owners}
    spec, values = position.item.spec, position.values(root)
    return Size(_count(own), spec.flops(values, length), spec.activations(values, length) + 4 * root["d_model"])


def _count(shapes: Shapes) -> int:
    return sum(map(prod, shapes.values()))


def _frame_size(setting: Setting) -> Size:
    root, head = setting.root, setting.head
    width, vocabulary = root["d_model"], root["vocab_size"]
    maps = linear("logits", setting.head_width, vocabulary, head["bias"])
    rest = norm("embed_norm", root["embed_norm"], width) | norm("head_norm", head["norm"], setting.head_width)
    if head["transform"]:
        maps |= linear("transform", setting.head_width, setting.head_width, head["bias"])
    if not head["tie_embedding"]:
        rest["tokens"] = (vocabulary, width)
    if root["positions"] == "learned":
        rest["positions"] = (root["max_len"], width)
    if root["bigram_buckets"]:
        rest |= {"bigram": (root["bigram_buckets"], root["bigram_dim"]), "bigram_scale": ()}
        maps |= linear("bigram_out", root["bigram_dim"], width) if root["bigram_dim"] != width else {}
    if root["smear"]:
        rest["smear"] = (width,)
    return Size(_count(maps | rest), matrix_flops(maps), 3 * vocabulary + 4 * width)
