"""What every mechanism is made from."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

State = Any


@dataclass
class Context:
    """What the sublayers of one forward call have in common."""

    ids: Tensor
    start: int
    """The position of the first of `ids` in its sequence."""


def linear(inputs: int, outputs: int, bias: bool = False, gain: float = 0.5) -> nn.Linear:
    """A linear map that scales unit inputs by `gain`.

    A branch's last map has gain 0: the fresh model is then its embedding alone, which learns much sooner.
    """
    layer = nn.Linear(inputs, outputs, bias)
    nn.init.normal_(layer.weight, std=gain / inputs**0.5)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def activation(name: str) -> nn.Module:
    return {"silu": nn.SiLU(), "gelu": nn.GELU(), "gelu_new": nn.GELU("tanh"), "tanh": nn.Tanh()}[name]
