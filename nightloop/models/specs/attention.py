"""The spec of standard attention."""

from collections.abc import Mapping
from typing import Any, ClassVar

from nightloop.models.fields import Fields, Flag, Integer, Values
from nightloop.models.specs.base import (
    HEAD_DIM,
    N_HEADS,
    Lock,
    Mechanism,
    Shapes,
    check_divides,
    check_rope,
    linear,
    matrix_flops,
    mean_keys,
    norm,
    rope_theta,
)

WINDOW = Integer(
    "how many keys a query sees, itself included; 0 is all", default=0, low=0, high=2**20, domain=(0, 32, 64, 128)
)
VALUE_TABLE = "value_embedding.table.weight"


# These three are as in modules/attention.py, which cannot be imported without torch.
QUERY_BLOCK = 128
MOST_KEYS_IN_BLOCKS = 1024
GATE_CHANNELS = 12


def score_activations(n_heads: int, window: int, length: int) -> int:
    """Estimate what a CPU keeps of the scores: all weights for a short sequence, and otherwise a window's mask."""
    if length > MOST_KEYS_IN_BLOCKS:
        return length if window else 0
    if window:
        window += QUERY_BLOCK  # a block keeps the keys of all its queries
    return n_heads * mean_keys(window, length)


class Attention(Mechanism):
    """Causal softmax attention, with grouped heads, a window and the Parameter Golf options."""

    slot = "A"
    module = "attention.Attention"
    fields: ClassVar[Fields] = {
        "n_heads": N_HEADS,
        "n_kv_heads": Integer(
            "the number of key and value heads; n_heads", default=lambda v: v["n_heads"], domain=(None, 1, 2, 4)
        ),
        "head_dim": HEAD_DIM,
        "window": WINDOW,
        "rope_dim": Integer(
            "how many of a head's first channels RoPE turns; head_dim, or 0 with learned positions",
            default=lambda v: v["head_dim"] if v["positions"] == "rope" else 0,
            low=0,
            domain=(None, 8, 16),
        ),
        "rope_theta": rope_theta(1e4),
        "qk_norm": Flag("RMSNorm on each head's queries and keys"),
        "bias": Flag("a bias on each of the four projections"),
        "xsa": Flag("exclusive self-attention: take the token's own value out of each head's output"),
        "output_gate": Flag("scale each head by a gate that reads the input's first 12 channels"),
        "value_embedding": Flag("add to the values a gated vector for each token, from a table of the layer's own"),
    }
    locks: ClassVar[Mapping[str, Lock]] = {
        "heads": Lock(members=("n_heads", "n_kv_heads", "head_dim"), weak=("rope_dim", "rope_theta"))
    }
    caches: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "kv": ("n_kv_heads", "head_dim", "window", "rope_dim", "rope_theta")
    }

    def check(self, v: Values, path: str) -> None:
        check_divides(v, path, "n_kv_heads", "n_heads")
        check_rope(v, path, "head_dim")

    def keywords(self, v: Values) -> dict[str, Any]:
        keywords = super().keywords(v)
        if v["value_embedding"]:
            keywords["vocab_size"] = v["vocab_size"]
        else:
            del keywords["value_embedding"]
        return keywords

    def shapes(self, v: Values) -> Shapes:
        width = v["d_model"]
        queries = v["n_heads"] * v["head_dim"]
        keys = v["n_kv_heads"] * v["head_dim"]
        head_norm = "rms_norm" if v["qk_norm"] else "none"
        shapes = linear("q", width, queries, v["bias"]) | norm("q_norm", head_norm, v["head_dim"])
        if "kv" not in v["borrows"]:
            shapes |= linear("k", width, keys, v["bias"]) | norm("k_norm", head_norm, v["head_dim"])
            shapes |= linear("v", width, keys, v["bias"])
            if v["value_embedding"]:
                shapes[VALUE_TABLE] = (v["vocab_size"], keys)
                shapes |= linear("value_embedding.gate", min(GATE_CHANNELS, width), v["n_kv_heads"])
        if v["output_gate"]:
            shapes |= linear("gate", min(GATE_CHANNELS, width), v["n_heads"])
        return shapes | linear("out", queries, width, v["bias"])

    def flops(self, v: Values, length: int) -> int:
        for_each_key = 4 * v["n_heads"] * v["head_dim"]  # its score, and its share of the output
        maps = {name: shape for name, shape in self.shapes(v).items() if name != VALUE_TABLE}
        return matrix_flops(maps) + for_each_key * mean_keys(v["window"], length)

    def activations(self, v: Values, length: int) -> int:
        return 10 * v["n_heads"] * v["head_dim"] + score_activations(v["n_heads"], v["window"], length)
