"""The base of all specs. A spec is what the language must know about a mechanism, without torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any, ClassVar, Literal

from nightloop.models.fields import Condition, Fields, Integer, NoDefault, Number, SettingError, Values, at

Shapes = dict[str, tuple[int, ...]]
"""The shapes of a module's parameters, by their names in its state dict."""
Slot = Literal["A", "M", "cell", "injection", "operation", "attachment"]
"""Where a mechanism can stand.

An A (attention, or another mixer of tokens) and an M (an MLP, or the like) make a layer. A cell is a step of a
time_loop, an injection comes between sublayers, an operation stands in `forward` by itself, and an attachment wraps a
whole layer_loop.
"""


@dataclass(frozen=True)
class Lock:
    """A group of a mechanism's fields that the walk treats as one."""

    members: tuple[str, ...]
    """The fields that make sense only when they are moved together."""
    weak: tuple[str, ...] = ()
    """The details that rarely deserve a trial."""


class Mechanism:
    """The spec of a mechanism. A subclass's docstring is the mechanism's description in the JSON Schema.

    The methods take `v`, which has the root's values, the mechanism's own, and under `borrows` the caches that it
    takes from other layers.
    """

    slot: ClassVar[Slot]
    module: ClassVar[str]
    """`file.Class` under `models/modules`. It is called with `reads` and `fields` as keywords."""
    reads: ClassVar[tuple[str, ...]] = ("d_model",)
    """The root's fields that its module needs."""
    fields: ClassVar[Fields]
    locks: ClassVar[Mapping[str, Lock]] = {}
    caches: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """The resources that it can share with other layers, each with the fields on which those must agree."""
    needs_m: ClassVar[bool] = True
    """For an A, whether its loop must have an M as well."""
    wired: ClassVar[tuple[str, ...]] = ()
    """The sizes of the connectome that it depends on. It then reads `graph`."""
    fixed_norm: ClassVar[str] = "none"
    """For an operation, its norm, which a setting cannot choose."""
    adds_to_stream: ClassVar[bool] = True
    """For an operation, whether its output is added to the stream, or replaces it."""

    def check(self, v: Values, path: str) -> None:
        """Raise SettingError if fields that are legal alone do not fit together."""

    def keywords(self, v: Values) -> dict[str, Any]:
        """Give the keywords of its module. Old exports are recognised only while their settings get the same ones."""
        return {name: v[name] for name in (*self.reads, *self.fields)}

    def cache_layout(self, resource: str) -> str:
        """Name the layout of a cache. Two mechanisms can share it only if they give the same name."""
        return self.module

    def width(self, v: Values) -> int:
        """Return the width of its output."""
        return v["d_model"]

    def shapes(self, v: Values) -> Shapes:
        """Give the shape of every parameter of its module."""
        raise NotImplementedError

    def inner_norms(self, v: Values) -> list[str]:
        """Name the normalisation layers inside its module. One that has no parameters must be added by hand."""
        return [name.removesuffix(".weight") for name in self.shapes(v) if name.endswith("norm.weight")]

    def flops(self, v: Values, length: int) -> int:
        """Count the forward FLOPs for each token of a sequence. By default there is one product with each matrix."""
        return matrix_flops(self.shapes(v))

    def activations(self, v: Values, length: int) -> int:
        """Estimate how many numbers training keeps for the backward pass, for each token."""
        raise NotImplementedError


def linear(name: str, inputs: int, outputs: int, bias: bool = False) -> Shapes:
    """Give the shapes of a linear map."""
    shapes: Shapes = {f"{name}.weight": (outputs, inputs)}
    if bias:
        shapes[f"{name}.bias"] = (outputs,)
    return shapes


def norm(name: str, kind: str, width: int) -> Shapes:
    """Give the shapes of a norm. `kind` is rms_norm, layer_norm or none, with or without pre_ or post_."""
    if kind == "none":
        return {}
    shapes: Shapes = {f"{name}.weight": (width,)}
    if "layer" in kind:
        shapes[f"{name}.bias"] = (width,)
    return shapes


def inside(name: str, shapes: Shapes) -> Shapes:
    """Give the shapes of a submodule, as its parent names them."""
    return {f"{name}.{inner}": shape for inner, shape in shapes.items()}


def matrix_flops(shapes: Shapes) -> int:
    """Count one multiplication and one addition for each entry of each linear map."""
    return sum(2 * prod(shape) for name, shape in shapes.items() if name.endswith(".weight") and len(shape) > 1)


def mean_keys(window: int, length: int) -> int:
    """Count the keys that a causal query sees on average. A window of 0 is no limit."""
    reach = min(window or length, length)
    return round(reach - reach * (reach - 1) / (2 * length))


def _default_head_dim(v: Values) -> int | NoDefault:
    if v["d_model"] % v["n_heads"]:
        rule = f"{v['n_heads']} heads do not divide d_model {v['d_model']}"
        return NoDefault("n_heads", rule, "Choose a divisor, or state head_dim.")
    return v["d_model"] // v["n_heads"]


N_HEADS = Integer("the number of query heads", high=1024, domain=(1, 2, 4, 8))
HEAD_DIM = Integer("the width of one head; d_model / n_heads", default=_default_head_dim, domain=(None, 16, 32, 64))
CONV = Integer("the taps of the causal convolution", default=4, high=64, domain=(2, 3, 4))


def rope_theta(default: float) -> Number:
    """Define the field `rope_theta`, whose default differs between mechanisms."""
    return Number(
        "RoPE's base",
        default=default,
        low=1,
        high=1e9,
        domain=tuple(sorted({1e2, 1e3, 1e4, default, 1e6})),
        only_if=Condition("RoPE turns some channels", lambda v: v["rope_dim"] > 0 and v.get("rotate", True)),
    )


def check_rope(v: Values, path: str, *widths: str) -> None:
    """Require that `rope_dim` is even, and no larger than any of the fields named in `widths`."""
    if v["rope_dim"] % 2:
        raise SettingError(at(path, "rope_dim"), f"RoPE turns pairs, and {v['rope_dim']} is odd", "State an even one.")
    for width in widths:
        if v["rope_dim"] > v[width]:
            rule = f"RoPE cannot turn {v['rope_dim']} of {v[width]} channels"
            raise SettingError(at(path, "rope_dim"), rule, f"State a rope_dim of at most {width}.")


def check_divides(v: Values, path: str, part: str, whole: str) -> None:
    """Require that the field named `part` divides the one named `whole`."""
    if v[whole] % v[part]:
        rule = f"{v[part]} does not divide {whole} {v[whole]}"
        raise SettingError(at(path, part), rule, f"Choose a divisor of {whole}.")
