"""DeepSeek V4's attention over a sliding window."""

import torch
from torch import Tensor, nn

from nightloop.models.modules.attention import attend_with
from nightloop.models.modules.norms import RmsNorm
from nightloop.models.modules.parts import (
    UNSHARED,
    Context,
    Sharing,
    StackedLinear,
    State,
    join_heads,
    linear,
    unit_rms,
)
from nightloop.models.modules.rope import rotate_neighbours


class SlidingAttention(nn.Module):
    """DeepSeek V4's attention over a window. One vector for each token, its entry, is key and value for every head.

    The state is the window's entries, and whatever `distant_entries` carries.
    """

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
        self.d_model = d_model
        self.head_dim = head_dim
        self.window = window
        self.out_groups = out_groups
        self.rope = (rope_dim, rope_theta)
        self.sharing = sharing
        self.q_down = linear(d_model, q_rank)
        self.q_norm = RmsNorm(q_rank)
        self.q = linear(q_rank, n_heads * head_dim)
        if "kv" not in sharing.borrows:
            self.kv = linear(d_model, head_dim)
            self.kv_norm = RmsNorm(head_dim)
        self.sinks = nn.Parameter(torch.zeros(n_heads))
        self.groups = StackedLinear(out_groups, n_heads * head_dim // out_groups, out_rank)
        self.out = linear(out_groups * out_rank, d_model, gain=0)

    def forward(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        latent = self.q_norm(self.q_down(x))  # [B, T, q_rank]
        q = unit_rms(self.q(latent).unflatten(-1, (-1, self.head_dim))).transpose(1, 2)  # [B, H, T, c]
        q = rotate_neighbours(q, context.start, *self.rope)
        fresh = None
        if "kv" not in self.sharing.borrows:
            fresh = rotate_neighbours(self.kv_norm(self.kv(x)), context.start, *self.rope)  # [B, T, c]

        heads, state = self.read_past(x, latent, q, fresh, state, context)
        # The values were rotated as keys. Rotating back leaves only their distance from the query.
        heads = rotate_neighbours(heads, -context.start, *self.rope, stride=-1)
        grouped = join_heads(heads).unflatten(-1, (self.out_groups, -1))  # [B, T, groups, H * c / groups]
        narrowed = torch.einsum("btgi,goi->btgo", grouped, self.groups.weight)  # [B, T, groups, out_rank]
        return self.out(narrowed.flatten(2)), state

    def read_past(
        self, x: Tensor, latent: Tensor, q: Tensor, fresh: Tensor | None, state: State, context: Context
    ) -> tuple[Tensor, State]:
        """Attend to the window, which ends with the `fresh` entries or else is borrowed, and to the distant entries."""
        recent, distant_state = state or (None, None)
        if fresh is None:
            near = self.sharing.borrowed("kv", context)
        else:
            near = fresh if recent is None else torch.cat([recent, fresh], dim=1)
            self.sharing.offer("kv", near, context)
            recent = near[:, -self.window :]
        distant, chosen, distant_state = self.distant_entries(x, latent, q, distant_state, context)
        entries = torch.cat([distant, near], dim=1)[:, None]  # [B, 1, S, c]
        heads = attend_with(q, entries, entries, self.window, chosen[:, None], sinks=self.sinks)
        return heads, (recent, distant_state)

    def distant_entries(
        self, x: Tensor, latent: Tensor, q: Tensor, state: State, context: Context
    ) -> tuple[Tensor, Tensor, State]:
        """Return entries [B, N, c] for the text beyond the window, and which of them each query sees [B, T, N].

        This class has none, so N is 0.
        """
        batch, length, _ = x.shape
        return x.new_zeros(batch, 0, self.head_dim), x.new_zeros(batch, length, 0, dtype=torch.bool), None
