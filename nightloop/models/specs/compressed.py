"""DeepSeek V4's three attentions: a window alone, or with compressed entries for the text before it."""

from collections.abc import Mapping
from typing import ClassVar

from nightloop.models.fields import Fields, Integer, SettingError, Values, at
from nightloop.models.specs.attention import QUERY_BLOCK
from nightloop.models.specs.base import (
    HEAD_DIM,
    N_HEADS,
    Lock,
    Mechanism,
    Shapes,
    check_divides,
    check_rope,
    inside,
    linear,
    matrix_flops,
    mean_keys,
    norm,
    rope_theta,
)

_ROTATION = ("rope_dim", "rope_theta")


def _compressor(d_model: int, width: int, rate: int, overlap: bool) -> Shapes:
    projected = 2 * width if overlap else width
    maps = linear("value", d_model, projected) | linear("score", d_model, projected)
    return maps | {"place": (rate, projected)} | norm("norm", "rms_norm", width)


class SlidingAttention(Mechanism):
    """A window in which one vector per token is both key and value for all heads, with a sink for each head."""

    slot = "A"
    module = "sliding.SlidingAttention"
    fields: ClassVar[Fields] = {
        "n_heads": N_HEADS,
        "head_dim": HEAD_DIM,
        "window": Integer(
            "how many tokens a query sees, itself included", default=32, high=2**20, domain=(32, 64, 128)
        ),
        "q_rank": Integer("the width of the queries' latent", default=64, domain=(32, 64, 128)),
        "out_groups": Integer(
            "groups of heads in the output map; 2, or 1 if n_heads is odd",
            default=lambda v: 2 - v["n_heads"] % 2,
            domain=(None, 1, 4),
        ),
        "out_rank": Integer("the width that each group is mapped to", default=32, domain=(16, 32, 64)),
        "rope_dim": Integer("how many of a head's last channels RoPE turns", default=8, low=0, domain=(4, 8, 16)),
        "rope_theta": rope_theta(1e4),
    }
    locks: ClassVar[Mapping[str, Lock]] = {
        "heads": Lock(members=("n_heads", "head_dim", "q_rank"), weak=("out_groups", "out_rank", *_ROTATION))
    }
    caches: ClassVar[Mapping[str, tuple[str, ...]]] = {"kv": ("head_dim", "window", *_ROTATION)}

    def check(self, v: Values, path: str) -> None:
        check_divides(v, path, "out_groups", "n_heads")
        check_rope(v, path, "head_dim")

    def cache_layout(self, resource: str) -> str:
        if resource == "kv":  # all three have the same window
            return SlidingAttention.module
        return self.module

    def shapes(self, v: Values) -> Shapes:
        width = v["d_model"]
        inner = v["n_heads"] * v["head_dim"]
        groups = v["out_groups"]
        shapes = linear("q_down", width, v["q_rank"]) | norm("q_norm", "rms_norm", v["q_rank"])
        shapes |= linear("q", v["q_rank"], inner)
        if "kv" not in v["borrows"]:
            shapes |= linear("kv", width, v["head_dim"]) | norm("kv_norm", "rms_norm", v["head_dim"])
        shapes |= {"sinks": (v["n_heads"],), "groups.weight": (groups, v["out_rank"], inner // groups)}
        return shapes | linear("out", groups * v["out_rank"], width)

    def inner_norms(self, v: Values) -> list[str]:
        return [*super().inner_norms(v), "q_heads_norm"]

    def flops(self, v: Values, length: int) -> int:
        return matrix_flops(self.shapes(v)) + 4 * v["n_heads"] * v["head_dim"] * self._entries_seen(v, length)

    def activations(self, v: Values, length: int) -> int:
        entries = min(v["window"] + QUERY_BLOCK, length) + length // v.get("rate", length)
        return v["n_heads"] * (12 * v["head_dim"] + 2 * entries)

    def _entries_seen(self, v: Values, length: int) -> int:
        """Count the entries that a query attends to on average."""
        return mean_keys(v["window"], length)


class Hca(SlidingAttention):
    """Heavily compressed attention: the window, and one pooled entry for every finished block."""

    module = "compressed.HeavilyCompressedAttention"
    overlap = False
    fields: ClassVar[Fields] = {
        **SlidingAttention.fields,
        "rope_theta": rope_theta(4e4),
        "rate": Integer("tokens per compressed entry", default=32, low=2, high=4096, domain=(8, 16, 32)),
    }
    caches: ClassVar[Mapping[str, tuple[str, ...]]] = {
        **SlidingAttention.caches,
        "compressed_kv": ("head_dim", "rate", *_ROTATION),
    }

    def check(self, v: Values, path: str) -> None:
        super().check(v, path)
        if v["window"] < v["rate"] - 1:
            rule = f"a window of {v['window']} would leave tokens of an unfinished block of {v['rate']} unseen"
            raise SettingError(at(path, "window"), rule, f"Raise it to {v['rate'] - 1}, or lower rate.")

    def shapes(self, v: Values) -> Shapes:
        shapes = super().shapes(v)
        if "compressed_kv" not in v["borrows"]:
            shapes |= inside("compressor", _compressor(v["d_model"], v["head_dim"], v["rate"], self.overlap))
        return shapes

    def _entries_seen(self, v: Values, length: int) -> int:
        mean_finished_blocks = length // (2 * v["rate"])
        return super()._entries_seen(v, length) + min(mean_finished_blocks, v.get("top_k", length))


class Csa(Hca):
    """Compressed sparse attention: overlapping blocks, of which an indexer picks the best few for each query."""

    module = "compressed.CompressedSparseAttention"
    overlap = True
    fields: ClassVar[Fields] = {
        **Hca.fields,
        "rate": Integer("tokens per compressed entry", default=4, low=2, high=4096, domain=(2, 4, 8)),
        "top_k": Integer("how many compressed entries a query sees", default=16, domain=(8, 16, 32)),
        "index_heads": Integer("the indexer's heads", default=4, high=1024, domain=(2, 4, 8)),
        "index_dim": Integer("the width of the indexer's keys", default=16, domain=(16, 32)),
    }
    locks: ClassVar[Mapping[str, Lock]] = {
        **Hca.locks,
        "index": Lock(members=("rate", "top_k"), weak=("index_heads", "index_dim")),
    }
    caches: ClassVar[Mapping[str, tuple[str, ...]]] = {
        **Hca.caches,
        "index_k": ("rate", "index_dim", *_ROTATION),
        "topk": ("rate", "top_k"),
    }

    def check(self, v: Values, path: str) -> None:
        super().check(v, path)
        check_rope(v, path, "index_dim")

    def shapes(self, v: Values) -> Shapes:
        if "topk" in v["borrows"]:
            return super().shapes(v)
        indexer = linear("q", v["q_rank"], v["index_heads"] * v["index_dim"])
        indexer |= linear("mix", v["d_model"], v["index_heads"])
        if "index_k" not in v["borrows"]:
            indexer |= inside("compressor", _compressor(v["d_model"], v["index_dim"], v["rate"], overlap=True))
        return super().shapes(v) | inside("indexer", indexer)

    def flops(self, v: Values, length: int) -> int:
        flops = super().flops(v, length)
        if "topk" not in v["borrows"]:  # the indexer scores every finished block
            flops += v["index_heads"] * v["index_dim"] * length // v["rate"]
        return flops

    def activations(self, v: Values, length: int) -> int:
        return super().activations(v, length) + (v["index_heads"] + 4) * length // v["rate"]
