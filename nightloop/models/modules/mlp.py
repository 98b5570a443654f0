from torch import Tensor, nn

from nightloop.kernels.native import tuned
from nightloop.models.modules.parts import Context, State, activation, linear


@tuned("pointwise")
def mlp_hidden(up: Tensor, gate: Tensor | None, act: nn.Module, clamp: float = 0) -> Tensor:
    if gate is None:
        return act(up)
    return act(gate.clamp(max=clamp)) * up.clamp(-clamp, clamp) if clamp else act(gate) * up


class Mlp(nn.Module):
    pointwise = True

    def __init__(self, *, d_model: int, act: str, hidden_dim: int, gated: bool, bias: bool, clamp: float) -> None:
        super().__init__()
        self.act, self.clamp = activation(act), clamp
        self.up = linear(d_model, hidden_dim, bias)
        self.gate = linear(d_model, hidden_dim, bias) if gated else None
        self.down = linear(hidden_dim, d_model, bias, gain=0)

    def forward(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        return self.down(mlp_hidden(self.up(x), self.gate(x) if self.gate else None, self.act, self.clamp)), None
