import torch
from torch import Tensor, nn

from nightloop.models.modules.attention import attend
from nightloop.models.modules.norms import RmsNorm
from nightloop.models.modules.parts import UNSHARED, Context, Sharing, State, linear
from nightloop.models.modules.rope import rotate_neighbours


class LatentAttention(nn.Module):
    """Multi-head latent attention. The state is each token's latent vector and common key channels."""

    def __init__(
        self,
        *,
        d_model: int,
        n_heads: int,
        head_dim: int,
        value_dim: int,
        kv_rank: int,
        q_rank: int,
        rope_dim: int,
        rotate: bool,
        rope_theta: float,
        sharing: Sharing = UNSHARED,
    ) -> None:
        super().__init__()
        self.n_heads, self.sharing = n_heads, sharing
        self.head_parts, self.latent_parts = [head_dim, value_dim], [kv_rank, rope_dim]
        self.rope = (rope_dim if rotate else 0, rope_theta)
        self.q_down = linear(d_model, q_rank) if q_rank else nn.Identity()
        self.q_norm = RmsNorm(q_rank) if q_rank else nn.Identity()
        self.q = linear(q_rank or d_model, n_heads * (head_dim + rope_dim))
        if "kv" not in sharing.borrows:
            self.kv_down = linear(d_model, kv_rank + rope_dim)
            self.kv_norm = RmsNorm(kv_rank)
            self.kv = linear(kv_rank, n_heads * (head_dim + value_dim))
        self.out = linear(n_heads * value_dim, d_model, gain=0)

    def forward(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        q = rotate_neighbours(self._heads(self.q(self.q_norm(self.q_down(x)))), context.start, *self.rope)
        if "kv" in self.sharing.borrows:
            k, v = self.sharing.borrowed("kv", context)
        else:
            fresh = rotate_neighbours(self.kv_down(x), context.start, *self.rope)
            state = fresh if state is None else torch.cat([state, fresh], dim=1)
            latent, common = state.split(self.latent_parts, dim=-1)
            k, v = self._heads(self.kv(self.kv_norm(latent))).split(self.head_parts, dim=-1)
            k = torch.cat([k, common[:, None].expand(-1, self.n_heads, -1, -1)], dim=-1)
            self.sharing.offer("kv", (k, v), context)
        return self.out(attend(q, k, v).transpose(1, 2).flatten(2)), state

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.n_heads, -1)).transpose(1, 2)
