"""Works out how large a setting's model is from its specs alone, so that nothing is allocated."""

from dataclasses import dataclass
from math import prod

from nightloop.models.fields import Values
from nightloop.models.layout import Position, positions
from nightloop.models.setting import LayerLoop, Setting
from nightloop.models.specs import recall
from nightloop.models.specs.base import Shapes, linear, matrix_flops, norm

_STREAM_COPIES = 4
"""Roughly how many vectors of the stream's width a token leaves around each sublayer, and around the head."""
_LOGIT_COPIES = 3


@dataclass(frozen=True, kw_only=True)
class Size:
    """What a model, or a part of one, costs."""

    parameters: int
    flops: int
    """Of the forward pass, for each token."""
    activations: int
    """Roughly how many numbers training keeps for the backward pass, for each token."""
    memory_bytes: int = 0
    """What recall's memory takes. It has no parameters."""

    @property
    def memory_entries(self) -> int:
        return self.memory_bytes // recall.ENTRY_BYTES

    def __add__(self, other: "Size") -> "Size":
        return Size(
            parameters=self.parameters + other.parameters,
            flops=self.flops + other.flops,
            activations=self.activations + other.activations,
            memory_bytes=self.memory_bytes + other.memory_bytes,
        )


def size(setting: Setting, length: int) -> Size:
    """Measure a setting's model, for sequences of this length."""
    total = _embedding_and_head_size(setting)
    if setting.root["recall"]:
        total += _recall_size(setting)
    for loop in setting.loops:
        for position in positions(loop, setting.root):
            total += position_size(position, setting.root, length)
        if isinstance(loop, LayerLoop):
            total += _residual_size(loop, setting.root)
    return total


def position_size(position: Position, root: Values, length: int) -> Size:
    """Measure one run of a sublayer. Shared parameters count where they are first used."""
    unshared = {name: shape for name, shape in position.shapes(root).items() if name not in position.owners}
    spec = position.item.spec
    values = position.values(root)
    return Size(
        parameters=_count(unshared),
        flops=spec.flops(values, length),
        activations=spec.activations(values, length) + _STREAM_COPIES * root["d_model"],
    )


def _residual_size(loop: LayerLoop, root: Values) -> Size:
    spec = loop.residual_spec
    values = {**root, **loop.residual}
    return Size(
        parameters=spec.parameters(values, loop.sublayers_run),
        flops=spec.flops(values, loop.sublayers_run),
        activations=spec.activations(values, loop.sublayers_run),
    )


def _embedding_and_head_size(setting: Setting) -> Size:
    root = setting.root
    head = setting.head
    width = root["d_model"]
    vocab_size = root["vocab_size"]

    # Each token is multiplied by the maps. The other parameters cost no FLOPs to speak of.
    maps = linear("logits", setting.head_width, vocab_size, head["bias"])
    others = norm("embed_norm", root["embed_norm"], width) | norm("head_norm", head["norm"], setting.head_width)
    if head["transform"]:
        maps |= linear("transform", setting.head_width, setting.head_width, head["bias"])
    if not head["tie_embedding"]:
        others["tokens"] = (vocab_size, width)
    if root["positions"] == "learned":
        others["positions"] = (root["max_len"], width)
    if root["bigram_buckets"]:
        others["bigram"] = (root["bigram_buckets"], root["bigram_dim"])
        others["bigram_scale"] = ()
        if root["bigram_dim"] != width:
            maps |= linear("bigram_out", root["bigram_dim"], width)
    if root["smear"]:
        others["smear"] = (width,)
    return Size(
        parameters=_count(maps | others),
        flops=matrix_flops(maps),
        activations=_LOGIT_COPIES * vocab_size + _STREAM_COPIES * width,
    )


def _recall_size(setting: Setting) -> Size:
    root = setting.root
    shapes = recall.shapes(root, setting.head_width)
    return Size(
        parameters=_count(shapes),
        flops=2 * _count(shapes),
        activations=recall.activations(root),
        memory_bytes=recall.memory_bytes(root),
    )


def _count(shapes: Shapes) -> int:
    return sum(map(prod, shapes.values()))
