"""The spec of over-encoding."""

from typing import ClassVar

from nightloop.models.fields import Choice, Fields, Integer, Integers, Values
from nightloop.models.specs.base import Mechanism, Shapes, check_divides, inside, linear, matrix_flops, norm


class OverEncoding(Mechanism):
    """Hashed n-gram tables, added to the stream before the sublayers named in `layers`."""

    slot = "injection"
    module = "hashing.OverEncoding"
    reads = ("d_model", "act")
    fields: ClassVar[Fields] = {
        "ngram": Integers(
            "the orders", default=[2, 3], low=2, high=16, count=(1, 8), as_set=True, domain=([2], [2, 3], [2, 3, 4])
        ),
        "heads": Integer("tables per order, which split d_model", default=2, high=64, domain=(1, 2, 4)),
        "buckets": Integer("the rows of each table", default=4096, high=2**26, domain=(1024, 4096, 16384)),
        "gate": Choice("what scales the sum, per token", default="mlp", domain=("mlp", "none")),
    }

    def check(self, v: Values, path: str) -> None:
        check_divides(v, path, "heads", "d_model")

    def shapes(self, v: Values) -> Shapes:
        tables = len(v["ngram"]) * v["heads"]
        return {"tables.weight": (tables * v["buckets"], v["d_model"] // v["heads"])} | self._maps(v)

    def inner_norms(self, v: Values) -> list[str]:
        return ["gate_norm"] if v["gate"] == "mlp" else []

    def flops(self, v: Values, length: int) -> int:
        return matrix_flops(self._maps(v))

    def activations(self, v: Values, length: int) -> int:
        return (len(v["ngram"]) + 3) * v["d_model"]

    def _maps(self, v: Values) -> Shapes:
        """Give the shapes of all but the tables, which cost no FLOPs."""
        width = v["d_model"]
        shapes = linear("out", len(v["ngram"]) * width, width)
        if v["gate"] == "mlp":
            narrow = max(1, width // 4)
            gate = norm("0", "rms_norm", width)  # the names are places in an nn.Sequential
            gate |= linear("1", width, narrow, bias=True) | linear("3", narrow, 1, bias=True)
            shapes |= inside("gate", gate)
        return shapes
