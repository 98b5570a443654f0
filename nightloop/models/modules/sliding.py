import torch
from torch import Tensor, nn

from nightloop.models.modules.attention import attend_with
from nightloop.models.modules.norms import RmsNorm
from nightloop.models.modules.parts import UNSHARED, Context, Sharing, StackedLinear, State, linear, unit_rms
from nightloop.models.modules.rope import rotate_neighbours


class SlidingAttention(nn.Module):
    """DeepSeek V4's attention over a window: one vector per token is key and value for every head."""

    def __init__(
        self,
        *,
        d_model: int,
        n_heads: int,
        head_dim: int,
        window: int,
        q_rank: int,
        out_groups: int,
        out_rank: int,
        rope_dim: int,
        rope_theta: float,
        sharing: Sharing = UNSHARED,
    ) -> None:
        super().__init__()
        self.d_model, self.head_dim, self.window = d_model, head_dim, window
        self.rope, self.sharing = (rope_dim, rope_theta), sharing
        self.q_down, self.q_norm, self.q = linear(d_model, q_rank), RmsNorm(q_rank), linear(q_rank, n_heads * head_dim)
        if "kv" not in sharing.borrows:
            self.kv, self.kv_norm = linear(d_model, head_dim), RmsNorm(head_dim)
        self.sinks = nn.Parameter(torch.zeros(n_heads))
        self.groups = StackedLinear(out_groups, n_heads * head_dim // out_groups, out_rank)
        self.out = linear(out_groups * out_rank, d_model, gain=0)

    def forward(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        recent, distant_state = state or (None, None)
        latent = self.q_norm(self.q_down(x))
        q = unit_rms(self.q(latent).unflatten(-1, (-1, self.head_dim))).transpose(1, 2)  # [B, H, T, c]
        q = rotate_neighbours(q, context.start, *self.rope)
        if "kv" in self.sharing.borrows:
            near = self.sharing.borrowed("kv", context)
        else:
            near = rotate_neighbours(self.kv_norm(self.kv(x)), context.start, *self.rope)
            near = near if recent is None else torch.cat([recent, near], dim=1)
            self.sharing.offer("kv", near, context)
            recent = near[:, -self.window :]
        distant, chosen, distant_state = self.distant_entries(x, latent, q, distant_state, context)

        entries = torch.cat([distant, near], dim=1)[:, None]
        heads = attend_with(q, entries, entries, self.window, chosen[:, None], sinks=self.sinks)
        heads = rotate_neighbours(heads, -context.start, *self.rope, stride=-1)  # the values carried their position
        grouped = heads.transpose(1, 2).flatten(2).unflatten(-1, (len(self.groups.weight), -1))
        return self.out(torch.einsum("btgi,goi->btgo", grouped, self.groups.weight).flatten(2)), (recent, distant_state)

    def distant_entries(
        self, x: Tensor, latent: Tensor, q: Tensor, state: State, context: Context
    ) -> tuple[Tensor, Tensor, State]:
        """Entries [B, N, c] beyond the window, and which of them each query sees [B, T, N]. Here, none."""
        return x.new_zeros(len(x), 0, self.head_dim), x.new_zeros(*x.shape[:2], 0, dtype=torch.bool), None
