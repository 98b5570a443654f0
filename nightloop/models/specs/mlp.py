from typing import ClassVar

from nightloop.models.fields import Fields, Flag, Integer, Values
from nightloop.models.specs.base import Mechanism, Shapes, linear


class Mlp(Mechanism):
    slot = "M"
    module = "mlp.Mlp"
    reads = ("d_model", "act")
    fields: ClassVar[Fields] = {
        "hidden_dim": Integer("the inner width", high=2**18, domain=(128, 256, 384, 512, 768)),
        "gated": Flag("multiply the activation by a second projection"),
        "bias": Flag("a bias on each projection"),
    }

    def shapes(self, v: Values) -> Shapes:
        shapes = linear("up", v["d_model"], v["hidden_dim"], v["bias"])
        if v["gated"]:
            shapes |= linear("gate", v["d_model"], v["hidden_dim"], v["bias"])
        return shapes | linear("down", v["hidden_dim"], v["d_model"], v["bias"])

    def activations(self, v: Values, length: int) -> int:
        return (4 if v["gated"] else 2) * v["hidden_dim"]
