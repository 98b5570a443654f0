"""The spec of Kimi Delta Attention."""

from collections.abc import Mapping
from typing import ClassVar

from nightloop.models.fields import Fields, Values
from nightloop.models.specs.base import CONV, HEAD_DIM, N_HEADS, Lock, Mechanism, Shapes, linear, norm


class Kda(Mechanism):
    """Kimi Delta Attention: a matrix memory per head, decayed per channel and corrected by the delta rule."""

    slot = "A"
    module = "kda.DeltaAttention"
    fields: ClassVar[Fields] = {"n_heads": N_HEADS, "head_dim": HEAD_DIM, "conv": CONV}
    locks: ClassVar[Mapping[str, Lock]] = {"heads": Lock(members=("n_heads", "head_dim"), weak=("conv",))}

    def shapes(self, v: Values) -> Shapes:
        width = v["d_model"]
        head_dim = v["head_dim"]
        inner = v["n_heads"] * head_dim
        shapes: Shapes = {"conv.taps": (3 * inner, v["conv"]), "log_rate": (v["n_heads"],), "step_bias": (inner,)}
        for name in ("q", "k", "v"):
            shapes |= linear(name, width, inner)
        for name in ("forget", "gate"):
            shapes |= linear(f"{name}_down", width, head_dim) | linear(name, head_dim, inner)
        shapes |= linear("write", width, v["n_heads"])
        return shapes | norm("norm", "rms_norm", head_dim) | linear("out", inner, width)

    def inner_norms(self, v: Values) -> list[str]:
        return ["q_norm", "k_norm", *super().inner_norms(v)]

    def flops(self, v: Values, length: int) -> int:
        inner = v["n_heads"] * v["head_dim"]
        delta_rule = 7 * inner * v["head_dim"]
        convolution = 6 * inner * v["conv"]
        return super().flops(v, length) + delta_rule + convolution

    def activations(self, v: Values, length: int) -> int:
        return v["n_heads"] * v["head_dim"] * (70 + v["head_dim"] // 8)  # mostly the decays within a chunk
