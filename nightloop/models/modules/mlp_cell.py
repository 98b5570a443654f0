"""The feed-forward block as a step of a time_loop."""

from typing import Any

from nightloop.models.modules.mlp import Mlp
from nightloop.models.modules.parts import linear


class MlpCell(Mlp):
    """An MLP whose output replaces the stream. With no residual to pass the input on, it cannot start at zero."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(**fields)
        self.down = linear(fields["hidden_dim"], fields["d_model"], fields["bias"], gain=2)
