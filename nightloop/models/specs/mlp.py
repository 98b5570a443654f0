"""The specs of the MLP and of the mixture of experts."""

from collections.abc import Mapping
from typing import ClassVar

from nightloop.models.fields import Choice, Condition, Fields, Flag, Integer, Integers, Number, SettingError, Values, at
from nightloop.models.specs.base import Lock, Mechanism, Shapes, Slot, inside, linear, matrix_flops

GATED = Flag("multiply the activation by a second projection")
CLAMP = Number(
    "cap the gate's input and both signs of the other projection; 0 is no cap",
    default=0.0,
    low=0,
    high=1e6,
    domain=(0.0, 10.0),
    only_if=Condition("gated is true", lambda v: v["gated"]),
)


def _mlp(d_model: int, hidden_dim: int, gated: bool, bias: bool = False) -> Shapes:
    shapes = linear("up", d_model, hidden_dim, bias)
    if gated:
        shapes |= linear("gate", d_model, hidden_dim, bias)
    return shapes | linear("down", hidden_dim, d_model, bias)


class Mlp(Mechanism):
    """Up, the root's `act`, and down again."""

    slot: ClassVar[Slot] = "M"
    module = "mlp.Mlp"
    reads = ("d_model", "act")
    fields: ClassVar[Fields] = {
        "hidden_dim": Integer("the inner width", high=2**18, domain=(128, 256, 384, 512, 768)),
        "gated": GATED,
        "bias": Flag("a bias on each projection"),
        "clamp": CLAMP,
    }

    def shapes(self, v: Values) -> Shapes:
        return _mlp(v["d_model"], v["hidden_dim"], v["gated"], v["bias"])

    def activations(self, v: Values, length: int) -> int:
        copies = 4 if v["gated"] else 2
        return copies * v["hidden_dim"]


class MlpCell(Mlp):
    """Up, the root's `act`, and down again, at each step and with no residual."""

    slot = "cell"
    module = "mlp_cell.MlpCell"


class Moe(Mechanism):
    """A mixture of MLP experts. No token is ever dropped, since a capacity limit would leak the future."""

    slot = "M"
    module = "moe.Moe"
    reads = ("d_model", "act", "vocab_size")
    fields: ClassVar[Fields] = {
        "n_experts": Integer("the experts, shared ones included", low=2, high=4096, domain=(4, 8, 16)),
        "top_k": Integers(
            "[active in all, shared]", low=0, high=4096, count=(2, 2), domain=([2, 0], [3, 0], [2, 1], [3, 1], [4, 1])
        ),
        "hidden_dim": Integer("one expert's inner width", high=2**18, domain=(64, 112, 176, 256)),
        "gated": GATED,
        "clamp": CLAMP,
        "router": Choice(
            "what turns the router's logits into scores",
            default="softmax",
            domain=("softmax", "sigmoid", "sqrt_softplus"),
        ),
        "scale": Number(
            "the sum of the chosen experts' weights", default=1.0, low=1e-3, high=1e3, domain=(1.0, 1.5, 2.446)
        ),
        "hashed": Flag("choose experts by a fixed table of token ids; the router only weighs them"),
        "balance": Choice(
            "how load is evened out: by an auxiliary loss, or by a bias on the choice",
            default="loss",
            domain=("loss", "bias", "none"),
            only_if=Condition("hashed is false", lambda v: not v["hashed"]),
        ),
    }
    locks: ClassVar[Mapping[str, Lock]] = {
        "experts": Lock(members=("n_experts", "top_k", "hidden_dim"), weak=("router", "scale", "hashed", "balance"))
    }

    def check(self, v: Values, path: str) -> None:
        active, shared = v["top_k"]
        if not shared < active <= v["n_experts"]:
            rule = f"{active} active experts, {shared} of them shared, cannot be had from {v['n_experts']}"
            raise SettingError(at(path, "top_k"), rule, "Keep shared < active <= n_experts.")

    def shapes(self, v: Values) -> Shapes:
        _, shared = v["top_k"]
        routed = v["n_experts"] - shared
        expert = _mlp(v["d_model"], v["hidden_dim"], v["gated"])
        shapes = {name: (routed, *shape) for name, shape in expert.items()}
        if shared:
            shapes |= inside("shared", _mlp(v["d_model"], shared * v["hidden_dim"], v["gated"]))
        return shapes | linear("router", v["d_model"], routed)

    def flops(self, v: Values, length: int) -> int:
        active, shared = v["top_k"]
        expert = matrix_flops(_mlp(v["d_model"], v["hidden_dim"], v["gated"]))
        router = 2 * v["d_model"] * (v["n_experts"] - shared)
        return active * expert + router

    def activations(self, v: Values, length: int) -> int:
        active, _ = v["top_k"]
        return active * (4 * v["hidden_dim"] + 3 * v["d_model"]) + 2 * v["n_experts"]
