import torch
from torch import Tensor, nn

from nightloop.models.modules.microtubule import attend_by, extended, small_linear, split_heads
from nightloop.models.modules.norms import LayerNorm
from nightloop.models.modules.parts import Context, State


class Workspace(nn.Module):
    """Attention without positions, in a bottleneck. The state is its keys and values."""

    def __init__(
        self, *, d_model: int, ratio: int, n_heads: int, window: int, broadcast: float, dropout: float
    ) -> None:
        super().__init__()
        width, self.window, self.dropout = d_model // ratio, window, dropout
        self.head_dim = width // n_heads
        self.compress, self.broadcast = small_linear(d_model, width), small_linear(width, d_model)
        self.q, self.k, self.v, self.out = (small_linear(width, width) for _ in range(4))
        self.norm, self.out_norm, self.gate = LayerNorm(width), LayerNorm(width), nn.Parameter(torch.tensor(broadcast))

    def forward(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        w = self.norm(self.compress(x))
        q, k, v = (split_heads(part(w), self.head_dim) for part in (self.q, self.k, self.v))
        (k, v), state = extended(state, self.window, k, v)

        def rescore(scores: Tensor, seen: slice, visible: Tensor) -> Tensor:
            return scores + torch.where(visible, 0.0, -torch.inf)

        w = self.out_norm(w + self.out(attend_by(rescore, q, k, v, self.window, self.dropout * self.training)))
        return self.gate * self.broadcast(w), state
