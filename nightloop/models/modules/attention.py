"""Causal softmax attention: its two operators, and the standard module."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nightloop.kernels.native import tuned
from nightloop.models.modules.mixing import add_gated
from nightloop.models.modules.norms import RmsNorm
from nightloop.models.modules.parts import UNSHARED, Context, Sharing, State, exact, linear, split_heads, table
from nightloop.models.modules.rope import rotate_halves

QUERY_BLOCK = 128
"""Queries are taken this many at a time, so that keys which a whole block cannot see are skipped."""
MOST_KEYS_IN_BLOCKS = 1024
"""Up to this many keys, plain products in blocks beat the CPU's fused kernel. But they keep all their weights."""
GATE_CHANNELS = 12
"""The gates of the output and of a value embedding read this many of the input's first channels."""


def visible_keys(queries: int, keys: int, window: int, device: torch.device) -> Tensor:
    """Make the causal mask [queries, keys], where the queries belong to the last keys. A window of 0 is no limit."""
    earlier_keys = keys - queries
    visible = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(earlier_keys)
    if window:
        visible = visible.triu(earlier_keys - window + 1)
    return visible


def query_blocks(q: Tensor, keys: int, window: int) -> Iterator[tuple[Tensor, slice, Tensor]]:
    """Yield q [..., T, c] in blocks, each with the range of keys that it can see and the mask over that range."""
    position = keys - q.shape[-2]  # of the block's first query, among the keys
    for block in q.split(QUERY_BLOCK, dim=-2):
        queries = block.shape[-2]
        first_key = max(0, position + 1 - window) if window else 0
        end = position + queries
        yield block, slice(first_key, end), visible_keys(queries, end - first_key, window, q.device)
        position = end


@tuned("attention")
def attend(q: Tensor, k: Tensor, v: Tensor, window: int = 0) -> Tensor:
    """Compute causal attention, in which the queries [B, H, T, c] belong to the last T of the keys [B, G, S, c].

    Each of the G heads of keys and values serves a group of H / G heads of queries.
    """
    queries = q.shape[2]
    keys = k.shape[2]
    group = q.shape[1] // k.shape[1]
    if q.is_cpu and keys <= MOST_KEYS_IN_BLOCKS:
        k = k.repeat_interleave(group, dim=1).flatten(0, 1)  # [B * H, S, c]
        v = v.repeat_interleave(group, dim=1).flatten(0, 1)
        scaled_q = q.flatten(0, 1) * q.shape[-1] ** -0.5
        outputs = []
        for block, seen, visible in query_blocks(scaled_q, keys, window):
            mask = torch.where(visible, 0.0, -torch.inf).to(v.dtype)
            weights = torch.baddbmm(mask, block, k[:, seen].mT).softmax(-1)
            outputs.append(weights @ v[:, seen])
        return torch.cat(outputs, dim=1).unflatten(0, q.shape[:2])

    # is_causal aligns the first query with the first key, which is wrong behind a cache.
    window_hides_keys = 0 < window < keys
    if queries == keys and not window_hides_keys:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=group > 1)
    if group > 1:  # a GPU's fused kernel for masks takes no groups
        k = k.repeat_interleave(group, dim=1)
        v = v.repeat_interleave(group, dim=1)
    return F.scaled_dot_product_attention(q, k, v, visible_keys(queries, keys, window, q.device))


@tuned("attention")
def attend_with(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: int = 0,
    chosen: Tensor | None = None,
    slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    bonus: Callable[[slice, slice], Tensor] | None = None,
    dropout: float = 0,
) -> Tensor:
    """Compute causal attention as `attend` does, with any of these additions.

    `chosen` [B, 1 or H, T, N] says which of the first N keys each query sees, in place of the window.
    `slopes` [H] lower a head's scores by so much for each token of distance.
    `sinks` [H] give each head one more score, which takes weight and has no value.
    `bonus(queries, keys)` is added to the scores of those two ranges.
    """
    k = k.repeat_interleave(q.shape[1] // k.shape[1], dim=1)  # [B, H, S, c]
    v = v.repeat_interleave(q.shape[1] // v.shape[1], dim=1)
    cached = k.shape[2] - q.shape[2]
    choosable = 0 if chosen is None else chosen.shape[3]
    outputs = []
    for block, seen, _ in query_blocks(q * q.shape[-1] ** -0.5, k.shape[2], window):
        length = block.shape[2]
        queries = slice(seen.stop - cached - length, seen.stop - cached)
        # The block reads the choosable keys before its window, and then the window.
        spans = [slice(0, min(choosable, seen.start)), seen]
        positions = torch.cat([torch.arange(span.start, span.stop, device=q.device) for span in spans])
        keys = torch.cat([k[:, :, span] for span in spans], dim=2)
        values = torch.cat([v[:, :, span] for span in spans], dim=2)

        distances = positions[-length:, None] - positions  # [length, keys]
        in_window = distances < (window or seen.stop)
        visible = (distances >= 0) & (in_window | (positions < choosable))
        if chosen is not None:
            picked = chosen[:, :, queries, : seen.stop]
            visible = visible & F.pad(picked, (0, len(positions) - picked.shape[3]), value=True)

        scores = exact(block @ keys.mT) + torch.where(visible, 0.0, -torch.inf)  # [B, H, length, keys]
        if slopes is not None:
            scores = scores - slopes[:, None, None] * distances
        if bonus:
            scores = scores + bonus(queries, seen)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], dim=-1)
        weights = scores.softmax(-1)[..., : len(positions)]  # without the sink's
        outputs.append(F.dropout(weights, dropout).to(v.dtype) @ values)
    return torch.cat(outputs, dim=2)


@tuned("attention")
def extend_caches(state: State, window: int, *new: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Append new entries to caches [..., S, c]. Return them whole, and cut to what a later query can still see."""
    whole = list(new)
    if state:
        whole = [torch.cat([old, fresh], dim=-2) for old, fresh in zip(state, new, strict=True)]
    return whole, [cache[..., -window:, :] for cache in whole]


class ValueEmbedding(nn.Module):
    """Adds a vector for each token and head to the values [B, T, H * c]. A gate scales it by 0 to 2."""

    def __init__(self, *, vocab_size: int, d_model: int, n_heads: int, head_dim: int) -> None:
        super().__init__()
        self.table = table(vocab_size, n_heads * head_dim, std=0.5)
        self.gate = linear(min(GATE_CHANNELS, d_model), n_heads, gain=0)

    def forward(self, values: Tensor, x: Tensor, ids: Tensor) -> Tensor:
        return add_gated(values, self.table(ids), x[..., : self.gate.in_features], self.gate.weight)


class Attention(nn.Module):
    """Causal softmax attention. The state is the keys and values that a later query can still see."""

    def __init__(
        self,
        *,
        d_model: int,
        n_heads: int,
        n_kv_heads: int,
        head_dim: int,
        window: int,
        rope_dim: int,
        rope_theta: float,
        qk_norm: bool,
        bias: bool,
        xsa: bool,
        output_gate: bool,
        value_embedding: bool = False,
        vocab_size: int = 0,
        sharing: Sharing = UNSHARED,
    ) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.window = window
        self.rope_dim = rope_dim
        self.rope_theta = rope_theta
        self.xsa = xsa
        self.sharing = sharing
        self.q = linear(d_model, n_heads * head_dim, bias)
        self.q_norm = RmsNorm(head_dim) if qk_norm else nn.Identity()
        if "kv" not in sharing.borrows:
            self.k = linear(d_model, n_kv_heads * head_dim, bias)
            self.k_norm = RmsNorm(head_dim) if qk_norm else nn.Identity()
            self.v = linear(d_model, n_kv_heads * head_dim, bias)
        self.value_embedding = None
        if value_embedding and "kv" not in sharing.borrows:
            self.value_embedding = ValueEmbedding(
                vocab_size=vocab_size, d_model=d_model, n_heads=n_kv_heads, head_dim=head_dim
            )
        self.gate = linear(min(GATE_CHANNELS, d_model), n_heads, gain=0) if output_gate else None
        self.out = linear(n_heads * head_dim, d_model, bias, gain=0)

    def forward(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        asking = x[:, -context.wanted :]  # only tokens whose output will be read need a query
        first_query = context.start + x.shape[1] - asking.shape[1]
        q = self.q_norm(split_heads(self.q(asking), self.head_dim))  # [B, H, T, c]
        q = rotate_halves(q, first_query, self.rope_dim, self.rope_theta)

        if "kv" in self.sharing.borrows:
            k, v = self.sharing.borrowed("kv", context)
        else:
            k = self.k_norm(split_heads(self.k(x), self.head_dim))  # [B, n_kv_heads, T, c]
            k = rotate_halves(k, context.start, self.rope_dim, self.rope_theta)
            v = self.v(x)
            if self.value_embedding:
                v = self.value_embedding(v, x, context.ids)
            v = split_heads(v, self.head_dim)
            (k, v), state = extend_caches(state, self.window, k, v)
            self.sharing.offer("kv", (k, v), context)

        heads = attend(q, k, v, self.window)  # [B, H, T, c]
        if self.xsa:  # take out what lies along the token's own value
            direction = F.normalize(exact(v[:, :, -q.shape[2] :]), dim=-1)
            direction = direction.repeat_interleave(q.shape[1] // direction.shape[1], dim=1)
            heads = heads - (heads * direction).sum(-1, keepdim=True) * direction
        heads = heads.transpose(1, 2)  # [B, T, H, c]
        if self.gate is not None:  # doubled, so that a fresh gate is 1
            heads = heads * 2 * self.gate(asking[..., : self.gate.in_features]).sigmoid()[..., None]
        return self.out(heads.flatten(2)), state
