"""What the language must know about a mechanism, without torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import ClassVar, Literal

from nightloop.models.fields import Fields, Integer, NoDefault, Number, SettingError, Values, at

Shapes = dict[str, tuple[int, ...]]
Slot = Literal["A", "M", "cell", "injection", "operation", "attachment"]
"""A and M make a layer, a cell is a step of a time_loop, an injection comes between sublayers, an operation stands in
`forward` by itself, and an attachment wraps a whole layer_loop."""


@dataclass(frozen=True)
class Lock:
    """Fields that make sense only when moved together, and details that rarely deserve a trial."""

    members: tuple[str, ...]
    weak: tuple[str, ...] = ()


class Mechanism:
    """A spec. Its methods take `v`: the root's values, its own, and `borrows`, the caches it takes from elsewhere."""

    slot: ClassVar[Slot]
    module: ClassVar[str]
    """`file.Class` under `models/modules`. It is called with `reads` and `fields` as keywords."""
    reads: ClassVar[tuple[str, ...]] = ("d_model",)
    fields: ClassVar[Fields]
    locks: ClassVar[Mapping[str, Lock]] = {}
    caches: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """The resources that it can share with other layers, each with the fields on which those must agree."""
    needs_m: ClassVar[bool] = True
    wired: ClassVar[tuple[str, ...]] = ()
    """The sizes of the connectome that it depends on. It then reads `graph`."""
    own_norm: ClassVar[str] = "none"
    adds_to_stream: ClassVar[bool] = True
    """These two are for an operation."""

    def check(self, v: Values, path: str) -> None:
        """Raise SettingError if fields that are legal alone do not fit together."""

    def cache_layout(self, resource: str) -> str:
        """Two mechanisms can share a resource only if they give the same answer here."""
        return self.module

    def width(self, v: Values) -> int:
        """Of its output."""
        return v["d_model"]

    def shapes(self, v: Values) -> Shapes:
        """Every parameter of the module, by name."""
        raise NotImplementedError

    def flops(self, v: Values, length: int) -> int:
        """Forward FLOPs per token in a sequence of `length`. By default, one product with each matrix."""
        return matrix_flops(self.shapes(v))

    def activations(self, v: Values, length: int) -> int:
        """Roughly how many numbers per token the backward pass keeps."""
        raise NotImplementedError


def linear(name: str, inputs: int, outputs: int, bias: bool = False) -> Shapes:
    return {f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if bias else {})


def norm(name: str, kind: str, width: int) -> Shapes:
    """`kind` is rms_norm, layer_norm or none, with or without pre_ or post_."""
    if kind == "none":
        return {}
    return {f"{name}.weight": (width,)} | ({f"{name}.bias": (width,)} if "layer" in kind else {})


def inside(name: str, shapes: Shapes) -> Shapes:
    return {f"{name}.{inner}": shape for inner, shape in shapes.items()}


def matrix_flops(shapes: Shapes) -> int:
    return sum(2 * prod(shape) for name, shape in shapes.items() if name.endswith(".weight") and len(shape) > 1)


def mean_keys(window: int, length: int) -> int:
    """How many keys a causal query sees on average. A window of 0 is no limit."""
    reach = min(window or length, length)
    return round(reach - reach * (reach - 1) / (2 * length))


def _even_share(v: Values) -> int | NoDefault:
    if v["d_model"] % v["n_heads"]:
        rule = f"{v['n_heads']} heads do not divide d_model {v['d_model']}"
        return NoDefault("n_heads", rule, "Choose a divisor, or state head_dim.")
    return v["d_model"] // v["n_heads"]


N_HEADS = Integer("the number of query heads", high=1024, domain=(1, 2, 4, 8))
HEAD_DIM = Integer("the width of one head; d_model / n_heads", default=_even_share, domain=(None, 16, 32, 64))
CONV = Integer("the taps of the causal convolution", default=4, high=64, domain=(2, 3, 4))


def rope_theta(default: float) -> Number:
    return Number(
        "RoPE's base",
        default=default,
        low=1,
        high=1e9,
        domain=tuple(sorted({1e2, 1e3, 1e4, default, 1e6})),
        only_if=("RoPE turns some channels", lambda v: v["rope_dim"] > 0 and v.get("rotate", True)),
    )


def check_rope(v: Values, path: str, *widths: str) -> None:
    if v["rope_dim"] % 2:
        raise SettingError(at(path, "rope_dim"), f"RoPE turns pairs, and {v['rope_dim']} is odd", "State an even one.")
    for width in widths:
        if v["rope_dim"] > v[width]:
            rule = f"RoPE cannot turn {v['rope_dim']} of {v[width]} channels"
            raise SettingError(at(path, "rope_dim"), rule, f"State a rope_dim of at most {width}.")


def check_divides(v: Values, path: str, part: str, whole: str) -> None:
    if v[whole] % v[part]:
        rule = f"{v[part]} does not divide {whole} {v[whole]}"
        raise SettingError(at(path, part), rule, f"Choose a divisor of {whole}.")
