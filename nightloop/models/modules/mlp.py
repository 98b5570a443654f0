from torch import Tensor, nn

from nightloop.models.modules.parts import Context, State, activation, linear


class Mlp(nn.Module):
    def __init__(self, *, d_model: int, act: str, hidden_dim: int, gated: bool, bias: bool) -> None:
        super().__init__()
        self.act = activation(act)
        self.up = linear(d_model, hidden_dim, bias)
        self.gate = linear(d_model, hidden_dim, bias) if gated else None
        self.down = linear(hidden_dim, d_model, bias, gain=0)

    def forward(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        hidden = self.act(self.up(x)) if self.gate is None else self.act(self.gate(x)) * self.up(x)
        return self.down(hidden), None
