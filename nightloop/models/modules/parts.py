"""The pieces that every mechanism is made from."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nightloop.kernels.native import tuned

State = Any
"""What a module carries from one call to the next when decoding. It is None at the start of a sequence."""


@dataclass
class Context:
    """What the sublayers of one forward call have in common."""

    ids: Tensor
    start: int
    """The position of the first of `ids` in its sequence."""
    auxiliary: list[Tensor] | None
    """In training, the list to which mechanisms add losses of their own. These never enter a score."""
    caches: dict[tuple[str, int], Any] = field(default_factory=dict)
    """What layers lend to later ones, by the name of the cache and the layer that produced it."""
    offset: Tensor | None = None
    """What a brain adds to each sublayer's input, and never to the residual stream."""
    wanted: int = 0
    """If not 0, only this many last positions of the output will be read, and a mechanism may return just those."""
    recalled: Any = None
    """What recall has looked up, which it keeps for the logits."""


@dataclass(frozen=True)
class Sharing:
    """The caches that a sublayer takes from other layers or leaves for them, each with its producing layer."""

    borrows: dict[str, int]
    lends: dict[str, int]

    def borrowed(self, resource: str, context: Context) -> Any:
        return context.caches[resource, self.borrows[resource]]

    def offer(self, resource: str, cache: Any, context: Context) -> None:
        """Leave a cache for later layers, if any of them borrows it."""
        if resource in self.lends:
            context.caches[resource, self.lends[resource]] = cache


UNSHARED = Sharing(borrows={}, lends={})
GAIN = 0.7
"""The factor by which a fresh linear map scales inputs of unit variance."""


def linear(inputs: int, outputs: int, bias: bool = False, gain: float = GAIN) -> nn.Linear:
    """Make a linear map that scales unit inputs by `gain`.

    A branch's last map has gain 0: the fresh model is then its embedding alone, which learns much sooner.
    """
    layer = nn.Linear(inputs, outputs, bias)
    nn.init.normal_(layer.weight, std=gain / inputs**0.5)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def small_linear(inputs: int, outputs: int, bias: bool = False, std: float = 0.02) -> nn.Linear:
    """Make a linear map whose weights have a fixed, small standard deviation, whatever its width."""
    return linear(inputs, outputs, bias, gain=std * inputs**0.5)


class StackedLinear(nn.Module):
    """The weights of `count` linear maps, in one tensor [count, outputs, inputs]."""

    def __init__(self, count: int, inputs: int, outputs: int, gain: float = GAIN) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(count, outputs, inputs) * gain / inputs**0.5)


def table(rows: int, width: int, std: float) -> nn.Embedding:
    embedding = nn.Embedding(rows, width)
    nn.init.normal_(embedding.weight, std=std)
    return embedding


class SquaredRelu(nn.Module):
    """The square of ReLU."""

    def forward(self, x: Tensor) -> Tensor:
        return x.relu().square()


def activation(name: str) -> nn.Module:
    return {
        "silu": nn.SiLU(),
        "gelu": nn.GELU(),
        "gelu_new": nn.GELU("tanh"),
        "tanh": nn.Tanh(),
        "relu2": SquaredRelu(),
    }[name]


def exact(x: Tensor) -> Tensor:
    """Widen a tensor to at least fp32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def without_autocast(x: Tensor) -> torch.autocast:
    """Return a context in which mixed precision is off on the tensor's device."""
    return torch.autocast(x.device.type, enabled=False)


def split_heads(x: Tensor, head_dim: int) -> Tensor:
    """Turn [B, T, H * c] into [B, H, T, c]."""
    return x.unflatten(-1, (-1, head_dim)).transpose(1, 2)


def join_heads(x: Tensor) -> Tensor:
    """Turn [B, H, T, c] into [B, T, H * c]."""
    return x.transpose(1, 2).flatten(2)


@tuned("pointwise")
def unit_rms(x: Tensor, weight: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """Scale each vector of x [..., d] to a root mean square of 1, and then by `weight` [d]."""
    x = exact(x) if weight is None else x.to(weight.dtype)
    return F.rms_norm(x, x.shape[-1:], weight, eps)


@tuned("streams")
def blend(streams: Tensor, weights: Tensor) -> Tensor:
    """Sum each token's streams [..., n, d], weighted by that token's weights [..., n]."""
    return (weights[..., None] * streams).sum(-2)
