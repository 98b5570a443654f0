"""Kimi Delta Attention."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nightloop.kernels.native import tuned
from nightloop.models.modules.norms import RmsNorm
from nightloop.models.modules.parts import Context, State, exact, join_heads, linear, unit_rms, without_autocast
from nightloop.models.modules.recurrent import CausalConv, in_chunks, step_bias

DELTA_CHUNK = 16


@tuned("delta")
def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, write: Tensor, memory: Tensor
) -> tuple[Tensor, Tensor]:
    """Run the gated delta rule over a memory M, and return what is read [N, T, c] and the last memory.

    For each token: `M = diag(exp(log_decay)) M`, then `M += k (write (v - Mᵀk))ᵀ`, and then `Mᵀq` is read.
    Inputs are [N, T, c], but `write` is [N, T, 1] and the memory is [N, c, c]. Within a chunk the writes solve one
    triangular system, so only the memory is carried in a loop.
    """
    length = q.shape[1]
    size = min(DELTA_CHUNK, length)
    # Each becomes [N, chunks, size, c]. The padding neither decays nor writes.
    q, k, v, log_decay, write = (in_chunks(x, size) for x in (q, k, v, log_decay, write))

    # How token j's key looks from token i of the same chunk. Each pair's decay is one exponential, masked
    # beforehand: as exp(total_i) * exp(-total_j) it would overflow.
    total = log_decay.cumsum(2)
    future = total.new_full((size, size), -torch.inf).triu(1)[..., None]
    pair_decay = (total[:, :, :, None] + -total[:, :, None]).add_(future).exp_()  # [N, chunks, i, j, c]
    decayed_keys = pair_decay * k[:, :, None]
    overlaps, reads = (torch.stack([k, q], dim=3) @ decayed_keys.mT).unbind(3)  # each [N, chunks, i, j]

    # A token's update is `values - keys @ memory`, for the memory at the start of its chunk.
    from_start = total.exp()
    to_end = (total[:, :, -1:] - total).exp()
    system = (write * overlaps).tril(-1)
    right_sides = write * torch.cat([v, k * from_start], dim=-1)
    solved = torch.linalg.solve_triangular(system, right_sides, upper=False, unitriangular=True)
    solved_values, solved_keys = solved.chunk(2, dim=-1)

    memories = []
    updates = []
    per_chunk = (solved_values, solved_keys, (k * to_end).mT, from_start[:, :, -1, :, None])
    for values, keys, keys_at_end, decay in zip(*(x.unbind(1) for x in per_chunk), strict=True):
        memories.append(memory)
        update = torch.baddbmm(values, keys, memory, alpha=-1)  # [N, size, c]
        updates.append(update)
        memory = torch.baddbmm(decay * memory, keys_at_end, update)

    from_earlier_chunks = (q * from_start) @ torch.stack(memories, dim=1)
    from_this_chunk = reads @ torch.stack(updates, dim=1)
    return (from_earlier_chunks + from_this_chunk).flatten(1, 2)[:, :length], memory


def by_head(x: Tensor, heads: int) -> Tensor:
    """Turn [B, T, H * n] into [B * H, T, n], in at least fp32."""
    return exact(x).unflatten(-1, (heads, -1)).transpose(1, 2).flatten(0, 1)


@tuned("delta")
def delta_inputs(qkv: Tensor, steps: Tensor, log_rate: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Make the delta rule's q, k, v and log_decay, each [B * H, T, c].

    qkv is [B, T, 3 * H * c], the steps before their softplus are [B, T, H * c], and `log_rate` is [H].
    """
    heads = len(log_rate)
    qkv = exact(qkv).unflatten(-1, (3, heads, -1))  # [B, T, 3, H, c]
    q, k, v = qkv.permute(2, 0, 3, 1, 4).flatten(1, 2)

    # The keys get a length of 1, and the queries a length of 1 / √c.
    width = q.shape[2]
    q = unit_rms(q, q.new_full((width,), width**-1), 1e-6 / width)
    k = unit_rms(k, k.new_full((width,), width**-0.5), 1e-6 / width)

    rates = log_rate.exp().repeat(len(qkv))[:, None, None]
    return q, k, v, -rates * by_head(F.softplus(steps), heads)


class DeltaAttention(nn.Module):
    """Kimi Delta Attention. The state is the convolution's past and each head's memory [B * H, c, c]."""

    def __init__(self, *, d_model: int, n_heads: int, head_dim: int, conv: int) -> None:
        super().__init__()
        self.n_heads = n_heads
        self.head_dim = head_dim
        inner = n_heads * head_dim
        self.q = linear(d_model, inner)
        self.k = linear(d_model, inner)
        self.v = linear(d_model, inner)
        self.conv = CausalConv(3 * inner, conv)
        self.forget_down = linear(d_model, head_dim)
        self.forget = linear(head_dim, inner)
        self.log_rate = nn.Parameter(torch.empty(n_heads).uniform_(1, 16).log())
        self.step_bias = nn.Parameter(step_bias(inner))
        self.write = linear(d_model, n_heads)
        self.gate_down = linear(d_model, head_dim)
        self.gate = linear(head_dim, inner)
        self.norm = RmsNorm(head_dim)
        self.out = linear(inner, d_model, gain=0)

    def forward(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        past, memory = state or (None, None)
        batch = len(x)
        qkv, past = self.conv(torch.cat([self.q(x), self.k(x), self.v(x)], dim=-1), past)
        steps = self.forget(self.forget_down(x)) + self.step_bias
        q, k, v, log_decay = delta_inputs(qkv, steps, self.log_rate)  # each [B * H, T, c]
        write = by_head(self.write(x), self.n_heads).sigmoid()  # [B * H, T, 1]
        with without_autocast(x):
            if memory is None:
                memory = q.new_zeros(len(q), self.head_dim, self.head_dim)
            heads, memory = delta_rule(q, k, v, log_decay, write, memory)

        y = join_heads(self.norm(heads).unflatten(0, (batch, -1)))  # [B, T, H * c]
        gate = self.gate(self.gate_down(x)).sigmoid()
        return self.out(y * gate), (past, memory)
