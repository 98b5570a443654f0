"""The spec of the Elman cell."""

from typing import ClassVar

from nightloop.models.fields import Fields, Flag, SettingError, Values
from nightloop.models.specs.base import Mechanism, Shapes, linear


class Elman(Mechanism):
    """h = act(W_x x + b + W_h h), from h = 0."""

    slot = "cell"
    module = "elman.Elman"
    reads = ("d_model", "act")
    fields: ClassVar[Fields] = {"bias": Flag("a bias inside the activation", default=True)}

    def check(self, v: Values, path: str) -> None:
        if v["act"] == "relu2":
            raise SettingError(path, "with relu2 its state is squared at every token, and explodes", "Change act.")

    def shapes(self, v: Values) -> Shapes:
        width = v["d_model"]
        return linear("input", width, width, v["bias"]) | linear("recurrent", width, width)

    def activations(self, v: Values, length: int) -> int:
        return 4 * v["d_model"]
