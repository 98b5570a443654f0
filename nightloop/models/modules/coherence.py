from fractions import Fraction

import torch
from torch import Tensor, nn

from nightloop.kernels.native import tuned
from nightloop.models.modules.attention import attend_with, query_blocks
from nightloop.models.modules.microtubule import extended, join_heads, small_linear, split_heads
from nightloop.models.modules.parts import Context, State, exact


@tuned("attention")
def among_the_best(scores: Tensor, counts: Tensor, most: int) -> Tensor:
    """Whether each of scores [..., t, s] is among its row's best counts[t]. In a tie, the earlier key wins."""
    bars = scores.topk(most).values.gather(-1, (counts - 1).expand(*scores.shape[:-1])[..., None])
    above, level = scores > bars, scores == bars
    return above | level & (level.cumsum(-1, dtype=torch.int32) <= counts[:, None] - above.sum(-1, keepdim=True))


class Coherence(nn.Module):
    """The state is the keys and values, and each sequence's running sum and count of scores."""

    def __init__(self, *, d_model: int, n_heads: int, sparsity: float, window: int, dropout: float) -> None:
        super().__init__()
        self.head_dim, self.window, self.dropout = d_model // n_heads, window, dropout
        self.share = Fraction(sparsity).limit_denominator(10**6)  # in floats, ⌈100 · 0.07⌉ is 8
        self.q, self.k, self.v, self.out = (small_linear(d_model, d_model) for _ in range(4))
        self.scale, self.threshold = nn.Parameter(torch.tensor(0.05)), nn.Parameter(torch.tensor(0.5))
        self.collapse = nn.Sigmoid()

    def forward(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        caches, earlier_sum, earlier_count = state or (None, 0, 0)
        q, k, v = (split_heads(part(x), self.head_dim) for part in (self.q, self.k, self.v))
        (k, v), caches = extended(caches, self.window, k, v)
        sums, counts, blocks, dropout = [], [], [], self.dropout * self.training
        for block, seen, visible in query_blocks(q, k.shape[2], self.window):
            scores = exact(block.detach() * self.head_dim**-0.5 @ k[:, :, seen].detach().mT)
            sums.append((scores.mean(1) * visible).sum(-1))
            counts.append(visible.sum(-1))
            kept = (-(-counts[-1] * self.share.numerator // self.share.denominator)).clamp(min=1)
            most = max(1, -(-visible.shape[1] * self.share // 1))
            best = among_the_best(scores.add_(torch.where(visible, 0.0, -torch.inf)), kept, most)
            blocks.append(attend_with(block, k[:, :, seen], v[:, :, seen], chosen=best, dropout=dropout))
        y = self.out(join_heads(torch.cat(blocks, dim=2)))
        total = earlier_sum + torch.cat(sums, dim=1).double().cumsum(1)
        count = earlier_count + torch.cat(counts).cumsum(0)
        gate = self.collapse(10 * ((total / count).to(self.threshold.dtype) - self.threshold))
        return self.scale * gate[..., None] * y, (caches, total[:, -1:], count[-1])
