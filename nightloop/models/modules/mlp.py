from torch import Tensor, nn

from nightloop.models.modules.parts import Context, State, activation, linear


def mlp_hidden(act: nn.Module, up: Tensor, gate: Tensor | None, clamp: float) -> Tensor:
    if gate is None:
        return act(up)
    return act(gate.clamp(max=clamp)) * up.clamp(-clamp, clamp) if clamp else act(gate) * up


class Mlp(nn.Module):
    def __init__(self, *, d_model: int, act: str, hidden_dim: int, gated: bool, bias: bool, clamp: float) -> None:
        super().__init__()
        self.act, self.clamp = activation(act), clamp
        self.up = linear(d_model, hidden_dim, bias)
        self.gate = linear(d_model, hidden_dim, bias) if gated else None
        self.down = linear(hidden_dim, d_model, bias, gain=0)

    def forward(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        return self.down(mlp_hidden(self.act, self.up(x), self.gate(x) if self.gate else None, self.clamp)), None
