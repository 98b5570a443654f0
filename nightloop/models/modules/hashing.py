"""Tables that are read at a hash of the last few token ids."""

import torch
from torch import Tensor, nn

from nightloop.models.modules.mixing import weighted_sum
from nightloop.models.modules.norms import RmsNorm
from nightloop.models.modules.parts import Context, State, activation, linear, table

HASH_PRIME = 2**31 - 1
PRIMITIVE_ROOT = 48271


def lagged_ids(ids: Tensor, past: Tensor | None, count: int) -> tuple[Tensor, Tensor]:
    """Return each id with those before it, [B, T, count], and the next call's `past`.

    The newest id comes first, and -1 stands for the ids before the start.
    """
    if past is None:
        past = ids.new_full((len(ids), count - 1), -1)
    padded = torch.cat([past, ids], dim=1)
    return padded.unfold(1, count, 1).flip(-1), padded[:, ids.shape[1] :]


class BigramHash(nn.Module):
    """Adds a vector for each hashed pair of tokens. The table's last row is for the first token, which has no pair."""

    def __init__(self, *, d_model: int, buckets: int, width: int) -> None:
        super().__init__()
        self.table = table(buckets, width, std=0)
        self.out = linear(width, d_model) if width != d_model else nn.Identity()
        self.scale = nn.Parameter(torch.tensor(0.05))

    def forward(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        pairs, state = lagged_ids(context.ids, state, 2)
        current, previous = pairs.unbind(-1)  # each [B, T]
        last_row = self.table.num_embeddings - 1
        hashes = (36313 * current) ^ (27191 * previous)
        rows = torch.where(previous < 0, last_row, hashes % last_row)
        return weighted_sum(x, None, self.out(self.table(rows)), self.scale), state


def hash_multipliers(order: int, head: int, longest: int) -> list[int]:
    """Return what one table's hash multiplies each of the last `longest` ids by. Ids beyond its order get 0.

    They are powers of a primitive root, and so large, unrelated, and the same on every machine.
    """
    first_power = 1_000_003 * order + 1009 * head
    multipliers = [pow(PRIMITIVE_ROOT, first_power + lag, HASH_PRIME) for lag in range(order)]
    return multipliers + [0] * (longest - order)


class OverEncoding(nn.Module):
    """Reads several hashed tables for each order of n-gram. Their rows are joined, projected and gated by x."""

    multipliers: Tensor

    def __init__(self, *, d_model: int, act: str, ngram: list[int], heads: int, buckets: int, gate: str) -> None:
        super().__init__()
        self.buckets = buckets
        multipliers = [hash_multipliers(order, head, max(ngram)) for order in ngram for head in range(heads)]
        self.register_buffer("multipliers", torch.tensor(multipliers))  # [tables, longest order]
        self.tables = table(len(multipliers) * buckets, d_model // heads, std=0)
        self.out = linear(len(ngram) * d_model, d_model)
        # These weights are drawn with or without a gate, so that a seed gives later layers the same ones.
        narrow = max(1, d_model // 4)
        gate_mlp = nn.Sequential(
            RmsNorm(d_model),
            linear(d_model, narrow, bias=True),
            activation(act),
            linear(narrow, 1, bias=True),
            nn.Sigmoid(),
        )
        self.gate = gate_mlp if gate == "mlp" else None

    def forward(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        n_tables, longest = self.multipliers.shape
        grams, state = lagged_ids(context.ids, state, longest)  # [B, T, longest]
        hashes = ((grams[:, :, None] + 1) * self.multipliers).sum(-1) % HASH_PRIME  # [B, T, tables]
        first_rows = self.buckets * torch.arange(n_tables, device=x.device)  # the tables lie one after another
        y = self.out(self.tables(hashes % self.buckets + first_rows).flatten(2))
        if self.gate:
            y = y * self.gate(x)
        return y, state
