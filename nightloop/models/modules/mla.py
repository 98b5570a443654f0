"""DeepSeek V3's multi-head latent attention."""

import torch
from torch import Tensor, nn

from nightloop.models.modules.attention import attend
from nightloop.models.modules.norms import RmsNorm
from nightloop.models.modules.parts import UNSHARED, Context, Sharing, State, join_heads, linear, split_heads
from nightloop.models.modules.rope import rotate_neighbours


class LatentAttention(nn.Module):
    """Multi-head latent attention: every head's keys and values unfold from one narrow vector for each token.

    The state is each token's latent vector, and the `rope_dim` key channels that all heads have in common.
    """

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
        self.n_heads = n_heads
        self.head_dim = head_dim
        self.value_dim = value_dim
        self.kv_rank = kv_rank
        self.rope_dim = rope_dim
        self.rotated_channels = rope_dim if rotate else 0
        self.rope_theta = rope_theta
        self.sharing = sharing
        self.q_down = linear(d_model, q_rank) if q_rank else nn.Identity()
        self.q_norm = RmsNorm(q_rank) if q_rank else nn.Identity()
        self.q = linear(q_rank or d_model, n_heads * (head_dim + rope_dim))
        if "kv" not in sharing.borrows:
            self.kv_down = linear(d_model, kv_rank + rope_dim)
            self.kv_norm = RmsNorm(kv_rank)
            self.kv = linear(kv_rank, n_heads * (head_dim + value_dim))
        self.out = linear(n_heads * value_dim, d_model, gain=0)

    def forward(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        asking = x[:, -context.wanted :]  # only tokens whose output will be read need a query
        first_query = context.start + x.shape[1] - asking.shape[1]
        q = self.q(self.q_norm(self.q_down(asking)))
        q = split_heads(q, self.head_dim + self.rope_dim)  # [B, H, T, c + rope_dim]
        q = rotate_neighbours(q, first_query, self.rotated_channels, self.rope_theta)

        if "kv" in self.sharing.borrows:
            k, v = self.sharing.borrowed("kv", context)
        else:
            fresh = rotate_neighbours(self.kv_down(x), context.start, self.rotated_channels, self.rope_theta)
            state = fresh if state is None else torch.cat([state, fresh], dim=1)  # [B, S, kv_rank + rope_dim]
            latent, common_keys = state.split([self.kv_rank, self.rope_dim], dim=-1)
            unfolded = split_heads(self.kv(self.kv_norm(latent)), self.head_dim + self.value_dim)
            k, v = unfolded.split([self.head_dim, self.value_dim], dim=-1)
            k = torch.cat([k, common_keys[:, None].expand(-1, self.n_heads, -1, -1)], dim=-1)  # [B, H, S, c + rope_dim]
            self.sharing.offer("kv", (k, v), context)
        return self.out(join_heads(attend(q, k, v))), state
