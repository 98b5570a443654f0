from collections.abc import Mapping
from typing import ClassVar

from nightloop.models.fields import Fields, Flag, Integer, Number, SettingError, Values, at
from nightloop.models.specs.base import Lock, Mechanism, Shapes, linear, norm


def _even_share(v: Values) -> int | None:
    """None, which `check` refuses, when the heads cannot split the width evenly."""
    return None if v["d_model"] % v["n_heads"] else v["d_model"] // v["n_heads"]


class Attention(Mechanism):
    slot = "A"
    module = "attention.Attention"
    fields: ClassVar[Fields] = {
        "n_heads": Integer("the number of query heads", high=1024, domain=(1, 2, 4, 8)),
        "n_kv_heads": Integer(
            "the number of key and value heads", default=lambda v: v["n_heads"], domain=(None, 1, 2, 4)
        ),
        "head_dim": Integer("the width of one head", default=_even_share, domain=(None, 16, 32, 64)),
        "window": Integer(
            "how many keys a query sees, itself included; 0 is all",
            default=0,
            low=0,
            high=2**20,
            domain=(0, 32, 64, 128),
        ),
        "rope_dim": Integer(
            "how many of a head's channels RoPE turns",
            default=lambda v: v["head_dim"] if v["positions"] == "rope" else 0,
            low=0,
            domain=(None, 8, 16),
        ),
        "rope_theta": Number("RoPE's base", default=1e4, low=1, high=1e9, domain=(1e2, 1e3, 1e4, 1e6)),
        "qk_norm": Flag("RMSNorm on each head's queries and keys"),
        "bias": Flag("a bias on each of the four projections"),
    }
    locks: ClassVar[Mapping[str, Lock]] = {
        "heads": Lock(members=("n_heads", "n_kv_heads", "head_dim"), weak=("rope_dim", "rope_theta"))
    }

    def check(self, v: Values, path: str) -> None:
        if v["head_dim"] is None:
            rule = f"{v['n_heads']} heads do not divide d_model {v['d_model']}"
            raise SettingError(at(path, "n_heads"), rule, "Choose a divisor, or state head_dim.")
        if v["n_heads"] % v["n_kv_heads"]:
            rule = f"{v['n_kv_heads']} does not divide n_heads {v['n_heads']}"
            raise SettingError(at(path, "n_kv_heads"), rule, "Choose a divisor of n_heads.")
        if v["rope_dim"] % 2 or v["rope_dim"] > v["head_dim"]:
            rule = f"RoPE cannot turn {v['rope_dim']} of a head's {v['head_dim']} channels"
            raise SettingError(at(path, "rope_dim"), rule, "State an even rope_dim of at most head_dim.")
        if v["rope_dim"] == 0 and v["rope_theta"] != self.fields["rope_theta"].default:
            raise SettingError(at(path, "rope_theta"), "has no effect while rope_dim is 0", "Remove it.")

    def shapes(self, v: Values) -> Shapes:
        queries, keys = v["n_heads"] * v["head_dim"], v["n_kv_heads"] * v["head_dim"]
        head_norm = "rms_norm" if v["qk_norm"] else "none"
        return (
            linear("q", v["d_model"], queries, v["bias"])
            | linear("k", v["d_model"], keys, v["bias"])
            | linear("v", v["d_model"], keys, v["bias"])
            | linear("out", queries, v["d_model"], v["bias"])
            | norm("q_norm", head_norm, v["head_dim"])
            | norm("k_norm", head_norm, v["head_dim"])
        )

    def flops(self, v: Values, length: int) -> int:
        reach = min(v["window"] or length, length)
        mean_keys = reach - reach * (reach - 1) / (2 * length)
        return super().flops(v, length) + round(4 * v["n_heads"] * v["head_dim"] * mean_keys)

    def activations(self, v: Values, length: int) -> int:
        # Fused attention keeps no scores; only a window's mask is as long as the sequence.
        return 10 * v["n_heads"] * v["head_dim"] + (length if v["window"] else 0)
