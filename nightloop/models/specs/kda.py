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
        width, head, inner = v["d_model"], v["head_dim"], v["n_heads"] * v["head_dim"]
        shapes: Shapes = {"conv.taps": (3 * inner, v["conv"]), "log_rate": (v["n_heads"],), "step_bias": (inner,)}
        for name in ("q", "k", "v"):
            shapes |= linear(name, width, inner)
        for name in ("forget", "gate"):
            shapes |= linear(f"{name}_down", width, head) | linear(name, head, inner)
        return (
            shapes | linear("write", width, v["n_heads"]) | norm("norm", "rms_norm", head) | linear("out", inner, width)
        )

    def flops(self, v: Values, length: int) -> int:
        return super().flops(v, length) + v["n_heads"] * v["head_dim"] * (7 * v["head_dim"] + 6 * v["conv"])

    def activations(self, v: Values, length: int) -> int:
        return v["n_heads"] * v["head_dim"] * (70 + v["head_dim"] // 8)  # most of it decays within a chunk
