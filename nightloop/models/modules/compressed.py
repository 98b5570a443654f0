"""DeepSeek V4's attentions over the text before the window, pooled block by block."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nightloop.kernels.native import tuned
from nightloop.models.modules.norms import RmsNorm
from nightloop.models.modules.parts import Context, Sharing, State, exact, linear, split_heads
from nightloop.models.modules.rope import rotate_neighbours
from nightloop.models.modules.sliding import SlidingAttention

INDEXER_LOSS_WEIGHT = 0.1


def with_previous_block(blocks: Tensor) -> Tensor:
    """Join the first half of the channels of the block before with a block's last half: [B, blocks - 1, 2 rate, c]."""
    width = blocks.shape[3] // 2
    return torch.cat([blocks[:, :-1, :, :width], blocks[:, 1:, :, width:]], dim=2)


@tuned("pooling")
def pool_blocks(tokens: Tensor, place: Tensor, overlap: bool) -> Tensor:
    """Pool the values and scores in tokens [2, B, T, projected] into entries [B, N, c], by their finished blocks.

    `place` [rate, projected] is added to each block's scores. With `overlap`, the first block gets no entry of its own.
    """
    rate = len(place)
    blocks = tokens.shape[2] // rate
    finished = tokens[:, :, : blocks * rate]
    values, scores = finished.unflatten(2, (blocks, rate))  # each [B, blocks, rate, projected]
    scores = scores + place
    if overlap:
        values = with_previous_block(values)
        scores = with_previous_block(scores)
    return (scores.softmax(2) * values).sum(2)


class Compressor(nn.Module):
    """Pools each finished block of `rate` tokens into one entry, by a softmax over the block for each channel.

    With `overlap`, an entry also pools the block before its own. The state is the entries, and the tokens that a
    later entry still needs.
    """

    def __init__(self, d_model: int, width: int, rate: int, overlap: bool, rope: tuple[int, float]) -> None:
        super().__init__()
        self.width = width
        self.rate = rate
        self.overlap = overlap
        self.rope = rope
        projected = 2 * width if overlap else width
        self.value = linear(d_model, projected)
        self.score = linear(d_model, projected)
        self.place = nn.Parameter(torch.zeros(rate, projected))  # a bias on the score, for each place in a block
        self.norm = RmsNorm(width)

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        fresh = exact(torch.stack([self.value(x), self.score(x)]))  # [2, B, T, projected]
        entries, waiting = state or self._first_state(fresh)
        waiting = torch.cat([waiting, fresh], dim=2)
        blocks = waiting.shape[2] // self.rate
        blocks_for_an_entry = 2 if self.overlap else 1
        if state and blocks < blocks_for_an_entry:  # as after most decoded tokens
            return entries, (entries, waiting)

        pooled = self.norm(pool_blocks(waiting, self.place, self.overlap))  # [B, new entries, width]
        pooled = rotate_neighbours(pooled, entries.shape[1] * self.rate, *self.rope, stride=self.rate)
        entries = torch.cat([entries, pooled], dim=1)
        return entries, (entries, waiting[:, :, pooled.shape[1] * self.rate :])

    def _first_state(self, fresh: Tensor) -> State:
        """Start with no entries. With overlap, a block that can get no weight stands before the first one."""
        _, batch, _, projected = fresh.shape
        waiting = fresh.new_zeros(2, batch, self.rate if self.overlap else 0, projected)
        waiting[1] = -torch.inf  # the scores
        return fresh.new_zeros(batch, 0, self.width), waiting


class HeavilyCompressedAttention(SlidingAttention):
    """Attention to the window, and to one pooled entry for every block that is finished."""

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
            entries, state = self.compressor(x, state)  # [B, N, c]
            self.sharing.offer("compressed_kv", entries, context)
        finished_blocks = (context.start + 1 + torch.arange(x.shape[1], device=x.device)) // self.rate  # [T]
        visible = torch.arange(entries.shape[1], device=x.device) < finished_blocks[:, None]  # [T, N]
        return entries, visible.expand(len(x), -1, -1), state


@tuned("indexer")
def index_scores(q: Tensor, keys: Tensor, mix: Tensor) -> Tensor:
    """Match q [B, heads, T, c] with keys [B, N, c], and sum the positive matches by the weights mix [B, T, heads]."""
    matches = (q @ keys[:, None].mT).relu()  # [B, heads, T, N]
    weighted = matches * mix.mT[..., None]
    return exact(weighted.sum(1))


class Indexer(nn.Module):
    """Gives cheap scores [B, T, N] of how much each query wants each of the N entries."""

    def __init__(
        self, d_model: int, q_rank: int, heads: int, width: int, rate: int, rope: tuple[int, float], sharing: Sharing
    ) -> None:
        super().__init__()
        self.width = width
        self.rope = rope
        self.sharing = sharing
        self.q = linear(q_rank, heads * width)
        self.mix = linear(d_model, heads)
        if "index_k" not in sharing.borrows:
            self.compressor = Compressor(d_model, width, rate, overlap=True, rope=rope)

    def forward(self, x: Tensor, latent: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        if "index_k" in self.sharing.borrows:
            keys = self.sharing.borrowed("index_k", context)
        else:
            keys, state = self.compressor(x, state)  # [B, N, width]
            self.sharing.offer("index_k", keys, context)
        q = split_heads(self.q(latent), self.width)  # [B, heads, T, width]
        q = rotate_neighbours(q, context.start, *self.rope)
        return index_scores(q, keys, self.mix(x)) * self.q.out_features**-0.5, state


@tuned("indexer")
def indexer_loss(scores: Tensor, q: Tensor, entries: Tensor, visible: Tensor) -> Tensor:
    """Compute the KL divergence from the heads' mean attention over all visible entries to the indexer's softmax.

    Choosing has no gradient, so this alone teaches the indexer; and it teaches nothing else.
    """
    floor = torch.finfo(scores.dtype).min  # not -inf, as the first queries see no entry at all
    with torch.no_grad():
        matches = exact(q @ (entries[:, None].mT * q.shape[-1] ** -0.5))  # [B, H, T, N]
        mask = ~visible[:, None] * matches.new_full((), floor)
        attention = matches.add_(mask).softmax(-1).mean(1)  # [B, T, N]
    predicted = scores.masked_fill(~visible, floor).log_softmax(-1)
    divergence = F.kl_div(predicted, attention, reduction="none")
    return (divergence * visible).sum(-1).mean()


@tuned("indexer")
def best_entries(scores: Tensor, visible: Tensor, count: int) -> Tensor:
    """Mark the `count` visible entries with the highest scores [B, T, N]. In a tie, the earlier entry wins."""
    # ReLU makes many scores tie at 0. A stable sort breaks ties alike at every length; topk does not.
    ranking = scores.masked_fill(~visible, -torch.inf).argsort(dim=-1, descending=True, stable=True)
    return torch.zeros_like(ranking, dtype=torch.bool).scatter(-1, ranking[..., :count], True) & visible


class CompressedSparseAttention(HeavilyCompressedAttention):
    """Attention to the window, and to the `top_k` finished blocks that an indexer scores highest."""

    overlap = True

    def __init__(self, *, top_k: int, index_heads: int, index_dim: int, **compressed_attention: Any) -> None:
        super().__init__(**compressed_attention)
        self.top_k = top_k
        if "topk" not in self.sharing.borrows:
            self.indexer = Indexer(
                d_model=self.d_model,
                q_rank=self.q.in_features,
                heads=index_heads,
                width=index_dim,
                rate=self.rate,
                rope=self.rope,
                sharing=self.sharing,
            )

    def distant_entries(
        self, x: Tensor, latent: Tensor, q: Tensor, state: State, context: Context
    ) -> tuple[Tensor, Tensor, State]:
        compressor_state, indexer_state = state or (None, None)
        entries, visible, compressor_state = super().distant_entries(x, latent, q, compressor_state, context)
        if "topk" in self.sharing.borrows:
            return entries, self.sharing.borrowed("topk", context), (compressor_state, None)

        scores, indexer_state = self.indexer(x.detach(), latent.detach(), indexer_state, context)  # [B, T, N]
        if context.auxiliary is not None:
            context.auxiliary.append(INDEXER_LOSS_WEIGHT * indexer_loss(scores, q, entries, visible))
        chosen = best_entries(scores.detach(), visible, self.top_k)
        self.sharing.offer("topk", chosen, context)
        return entries, chosen, (compressor_state, indexer_state)
