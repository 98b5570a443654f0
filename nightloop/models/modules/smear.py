"""Parameter Golf's SmearGate."""

import torch
from torch import Tensor, nn

from nightloop.kernels.native import tuned
from nightloop.models.modules.parts import Context, State


@tuned("mixes")
def blend_with_previous(x: Tensor, earlier: Tensor, shares: Tensor) -> Tensor:
    """Move each of x [B, T, d] by shares [d] of the way to the one before it. Before the first is earlier [B, 1, d]."""
    return x.lerp(torch.cat([earlier, x[:, :-1]], dim=1), shares)


class SmearGate(nn.Module):
    """Blends each embedding with the one before, channel by channel. The state is the last embedding."""

    def __init__(self, *, d_model: int) -> None:
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(d_model))

    def forward(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        if state is None:
            state = torch.zeros_like(x[:, :1])
        return blend_with_previous(x, state, self.gate.sigmoid()), x[:, -1:]
