"""Tables that are read at a hash of the last few token ids."""

import torch
from torch import Tensor, nn

from nightloop.models.modules.norms import RmsNorm
from nightloop.models.modules.parts import Context, State, activation, linear, table

HASH_PRIME = 2**31 - 1


def lagged_ids(ids: Tensor, past: Tensor | None, count: int) -> tuple[Tensor, Tensor]:
    """[B, T, count] of each id and those before it, newest first and -1 before the start; and the next `past`."""
    padded = torch.cat([ids.new_full((len(ids), count - 1), -1) if past is None else past, ids], dim=1)
    return padded.unfold(1, count, 1).flip(-1), padded[:, ids.shape[1] :]


class BigramHash(nn.Module):
    """A vector for each hashed pair of tokens. The last row is the first token's."""

    def __init__(self, *, d_model: int, buckets: int, width: int) -> None:
        super().__init__()
        self.table = table(buckets, width, std=0)
        self.out = linear(width, d_model) if width != d_model else nn.Identity()
        self.scale = nn.Parameter(torch.tensor(0.05))

    def forward(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        pairs, state = lagged_ids(context.ids, state, 2)
        current, previous, last_row = *pairs.unbind(-1), self.table.num_embeddings - 1
        rows = torch.where(previous < 0, last_row, (36313 * current ^ 27191 * previous) % last_row)
        return x + self.scale * self.out(self.table(rows)), state


class OverEncoding(nn.Module):
    """Several hashed tables for each order of n-gram, joined, projected and gated by the stream."""

    multipliers: Tensor

    def __init__(self, *, d_model: int, act: str, ngram: list[int], heads: int, buckets: int, gate: str) -> None:
        super().__init__()
        self.buckets = buckets
        # One row for each table. Powers of a primitive root: large, unrelated, and the same on every machine.
        multipliers = [
            [pow(48271, 1_000_003 * order + 1009 * head + lag, HASH_PRIME) * (lag < order) for lag in range(max(ngram))]
            for order in ngram
            for head in range(heads)
        ]
        self.register_buffer("multipliers", torch.tensor(multipliers))
        self.tables = table(len(multipliers) * buckets, d_model // heads, std=0)
        self.out = linear(len(ngram) * d_model, d_model)
        narrow = max(1, d_model // 4)
        layers = RmsNorm(d_model), linear(d_model, narrow, True), activation(act), linear(narrow, 1, True), nn.Sigmoid()
        self.gate = nn.Sequential(*layers) if gate == "mlp" else None

    def forward(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        count, longest = self.multipliers.shape
        grams, state = lagged_ids(context.ids, state, longest)
        rows = ((grams[:, :, None] + 1) * self.multipliers).sum(-1) % HASH_PRIME % self.buckets  # [B, T, tables]
        y = self.out(self.tables(rows + self.buckets * torch.arange(count, device=x.device)).flatten(2))
        return y * self.gate(x) if self.gate else y, state
