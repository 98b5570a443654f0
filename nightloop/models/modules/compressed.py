"""DeepSeek V4's attentions over the text before the window, pooled block by block."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nightloop.models.modules.norms import RmsNorm
from nightloop.models.modules.parts import Context, Sharing, State, exact, linear
from nightloop.models.modules.rope import rotate_neighbours
from nightloop.models.modules.sliding import SlidingAttention

INDEXER_LOSS_WEIGHT = 0.1


class Compressor(nn.Module):
    """One entry for each finished block. The state is the entries, and the tokens that a later one still needs."""

    def __init__(self, d_model: int, width: int, rate: int, overlap: bool, rope: tuple[int, float]) -> None:
        super().__init__()
        self.width, self.rate, self.overlap, self.rope = width, rate, overlap, rope
        self.value, self.score = linear(d_model, width * (1 + overlap)), linear(d_model, width * (1 + overlap))
        self.place = nn.Parameter(torch.zeros(rate, width * (1 + overlap)))
        self.norm = RmsNorm(width)

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        fresh = exact(torch.stack([self.value(x), self.score(x)]))  # [2, B, T, projected]
        if state is None:
            # With overlap, a block that can have no weight stands before the first.
            absent = fresh.new_zeros(2, len(x), self.rate * self.overlap, fresh.shape[-1])
            absent[1] = -torch.inf
            state = fresh.new_zeros(len(x), 0, self.width), absent
        entries, waiting = state[0], torch.cat([state[1], fresh], dim=2)
        count = waiting.shape[2] // self.rate
        values, scores = waiting[:, :, : count * self.rate].unflatten(2, (count, self.rate))
        scores = scores + self.place
        if self.overlap:  # the block before, through the first channels, and the block itself through the last
            values, scores = (
                torch.cat([part[:, :-1, :, : self.width], part[:, 1:, :, self.width :]], dim=2)
                for part in (values, scores)
            )
        pooled = self.norm((scores.softmax(2) * values).sum(2))
        pooled = rotate_neighbours(pooled, entries.shape[1] * self.rate, *self.rope, stride=self.rate)
        entries = torch.cat([entries, pooled], dim=1)
        return entries, (entries, waiting[:, :, pooled.shape[1] * self.rate :])


class HeavilyCompressedAttention(SlidingAttention):
    """The window, and every block that is finished."""

    overlap = False

    def __init__(self, *, rate: int, **window_attention: Any) -> None:
        super().__init__(**window_attention)
        self.rate = rate
        if "compressed_kv" not in self.sharing.borrows:
            self.compressor = Compressor(self.d_model, self.head_dim, rate, self.overlap, self.rope)

    def distant_entries(
        self, x: Tensor, latent: Tensor, q: Tensor, state: State, context: Context
    ) -> tuple[Tensor, Tensor, State]:
        if "compressed_kv" in self.sharing.borrows:
            entries = self.sharing.borrowed("compressed_kv", context)
        else:
            entries, state = self.compressor(x, state)
            self.sharing.offer("compressed_kv", entries, context)
        finished = (context.start + 1 + torch.arange(x.shape[1], device=x.device)) // self.rate
        visible = torch.arange(entries.shape[1], device=x.device) < finished[:, None]
        return entries, visible.expand(len(x), -1, -1), state


class Indexer(nn.Module):
    """Cheap scores [B, T, N] of how much each query wants each entry."""

    def __init__(
        self, d_model: int, q_rank: int, heads: int, width: int, rate: int, rope: tuple[int, float], sharing: Sharing
    ) -> None:
        super().__init__()
        self.heads, self.rope, self.sharing = heads, rope, sharing
        self.q, self.mix = linear(q_rank, heads * width), linear(d_model, heads)
        if "index_k" not in sharing.borrows:
            self.compressor = Compressor(d_model, width, rate, True, rope)

    def forward(self, x: Tensor, latent: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        if "index_k" in self.sharing.borrows:
            keys = self.sharing.borrowed("index_k", context)
        else:
            keys, state = self.compressor(x, state)
            self.sharing.offer("index_k", keys, context)
        q = rotate_neighbours(self.q(latent).unflatten(-1, (self.heads, -1)).transpose(1, 2), context.start, *self.rope)
        matches = (q @ keys[:, None].mT).relu() * self.mix(x).mT[..., None]  # [B, heads, T, N]
        return exact(matches.sum(1)) * self.q.out_features**-0.5, state


def indexer_loss(scores: Tensor, q: Tensor, entries: Tensor, visible: Tensor) -> Tensor:
    """KL from the heads' mean attention over all visible entries to the indexer's softmax.

    Choosing has no gradient, so this alone teaches the indexer; and it teaches nothing else.
    """
    floor = torch.finfo(scores.dtype).min  # not -inf, as the first queries see no entry at all
    with torch.no_grad():
        matches = exact(q @ (entries[:, None].mT * q.shape[-1] ** -0.5))
        wanted = matches.add_(~visible[:, None] * matches.new_full((), floor)).softmax(-1).mean(1)
    divergence = F.kl_div(scores.masked_fill(~visible, floor).log_softmax(-1), wanted, reduction="none")
    return (divergence * visible).sum(-1).mean()


class CompressedSparseAttention(HeavilyCompressedAttention):
    """The window, and the `top_k` finished blocks that the indexer likes best."""

    overlap = True

    def __init__(self, *, top_k: int, index_heads: int, index_dim: int, **compressed_attention: Any) -> None:
        super().__init__(**compressed_attention)
        self.top_k = top_k
        if "topk" not in self.sharing.borrows:
            self.indexer = Indexer(
                self.d_model, self.q.in_features, index_heads, index_dim, self.rate, self.rope, self.sharing
            )

    def distant_entries(
        self, x: Tensor, latent: Tensor, q: Tensor, state: State, context: Context
    ) -> tuple[Tensor, Tensor, State]:
        compressor_state, indexer_state = state or (None, None)
        entries, visible, compressor_state = super().distant_entries(x, latent, q, compressor_state, context)
        if "topk" in self.sharing.borrows:
            return entries, self.sharing.borrowed("topk", context), (compressor_state, None)
        scores, indexer_state = self.indexer(x.detach(), latent.detach(), indexer_state, context)
        if context.auxiliary is not None:
            context.auxiliary.append(INDEXER_LOSS_WEIGHT * indexer_loss(scores, q, entries, visible))
        # ReLU makes many scores tie at 0. A stable sort breaks ties alike at every length; topk does not.
        best = scores.detach().masked_fill(~visible, -torch.inf).argsort(dim=-1, descending=True, stable=True)
        chosen = torch.zeros_like(best, dtype=torch.bool).scatter(-1, best[..., : self.top_k], True) & visible
        self.sharing.offer("topk", chosen, context)
        return entries, chosen, (compressor_state, indexer_state)
