import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nightloop.kernels.native import tuned
from nightloop.models.modules.norms import RmsNorm
from nightloop.models.modules.parts import Context, State, exact, linear, unit_rms, without_autocast
from nightloop.models.modules.recurrent import CausalConv, step_bias

DELTA_CHUNK = 16


@tuned("delta")
def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, write: Tensor, memory: Tensor
) -> tuple[Tensor, Tensor]:
    """Per token: `S = diag(exp(log_decay)) S`, then `S += k (write (v - Sᵀk))ᵀ`, then read `Sᵀq`.

    Inputs are [N, T, c], but `write` is [N, T, 1] and the memory S is [N, c, c]. Within a chunk the writes solve one
    triangular system, so only the memory is carried in a loop.
    """
    length, size = q.shape[1], min(DELTA_CHUNK, q.shape[1])
    q, k, v, log_decay, write = (
        F.pad(x, (0, 0, 0, -length % size)).unflatten(1, (-1, size)) for x in (q, k, v, log_decay, write)
    )  # [N, chunks, size, c]; padding neither decays nor writes
    total = log_decay.cumsum(2)
    # Each pair's decay is one exponential, masked beforehand: as exp(total_i) * exp(-total_j) it would overflow.
    future = total.new_full((size, size), -torch.inf).triu(1)[..., None]
    decayed_keys = (total[:, :, :, None] + -total[:, :, None]).add_(future).exp_() * k[:, :, None]  # [.., i, j, c]
    overlaps, reads = (torch.stack([k, q], dim=3) @ decayed_keys.mT).unbind(3)
    from_start, to_end = total.exp(), (total[:, :, -1:] - total).exp()
    solved = torch.linalg.solve_triangular(
        (write * overlaps).tril(-1), write * torch.cat([v, k * from_start], dim=-1), upper=False, unitriangular=True
    )
    memories, updates = [], []
    steps = (*solved.chunk(2, dim=-1), (k * to_end).mT, from_start[:, :, -1, :, None])
    for values, keys, carried_keys, decay in zip(*(x.unbind(1) for x in steps), strict=True):
        memories.append(memory)
        updates.append(torch.baddbmm(values, keys, memory, alpha=-1))
        memory = torch.baddbmm(decay * memory, carried_keys, updates[-1])
    out = (q * from_start) @ torch.stack(memories, dim=1) + reads @ torch.stack(updates, dim=1)
    return out.flatten(1, 2)[:, :length], memory


class DeltaAttention(nn.Module):
    """Kimi Delta Attention. The state is the convolution's past and each head's memory."""

    def __init__(self, *, d_model: int, n_heads: int, head_dim: int, conv: int) -> None:
        super().__init__()
        inner, self.n_heads = n_heads * head_dim, n_heads
        self.q, self.k, self.v = linear(d_model, inner), linear(d_model, inner), linear(d_model, inner)
        self.conv = CausalConv(3 * inner, conv)
        self.forget_down, self.forget = linear(d_model, head_dim), linear(head_dim, inner)
        self.log_rate = nn.Parameter(torch.empty(n_heads).uniform_(1, 16).log())
        self.step_bias = nn.Parameter(step_bias(inner))
        self.write = linear(d_model, n_heads)
        self.gate_down, self.gate = linear(d_model, head_dim), linear(head_dim, inner)
        self.norm = RmsNorm(head_dim)
        self.out = linear(inner, d_model, gain=0)

    def forward(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        past, memory = state or (None, None)
        mixed, past = self.conv(torch.cat([self.q(x), self.k(x), self.v(x)], dim=-1), past)
        q, k, v = (
            exact(mixed).unflatten(-1, (3, self.n_heads, -1)).permute(2, 0, 3, 1, 4).flatten(1, 2)
        )  # [B * H, T, c]
        width = q.shape[-1]
        # The keys get a length of 1, and the queries that over the root of the width.
        q, k = (unit_rms(u, u.new_full((width,), width**power), 1e-6 / width) for u, power in ((q, -1), (k, -0.5)))
        steps = self._heads(F.softplus(self.forget(self.forget_down(x)) + self.step_bias))
        log_decay = -self.log_rate.exp().repeat(len(x))[:, None, None] * steps
        write = self._heads(self.write(x)).sigmoid()
        with without_autocast(x):
            memory = q.new_zeros(len(q), width, width) if memory is None else memory
            out, memory = delta_rule(q, k, v, log_decay, write, memory)
        out = self.norm(out).unflatten(0, (len(x), -1)).transpose(1, 2).flatten(2)
        return self.out(out * self.gate(self.gate_down(x)).sigmoid()), (past, memory)

    def _heads(self, x: Tensor) -> Tensor:
        return exact(x).unflatten(-1, (self.n_heads, -1)).transpose(1, 2).flatten(0, 1)
