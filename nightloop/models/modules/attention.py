from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nightloop.kernels.native import tuned
from nightloop.models.modules.norms import RmsNorm
from nightloop.models.modules.parts import UNSHARED, Context, Sharing, State, exact, linear
from nightloop.models.modules.rope import rotate_halves

QUERY_BLOCK = 128


def visible_keys(queries: int, keys: int, window: int, device: torch.device) -> Tensor:
    """[queries, keys], where the queries belong to the last of the keys. A window of 0 is no limit."""
    visible = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
    return visible.triu(keys - queries - window + 1) if window else visible


def query_blocks(q: Tensor, keys: int, window: int) -> Iterator[tuple[Tensor, slice, Tensor]]:
    """q [..., T, c] in blocks, each with the range of keys that it can see and the mask over that range."""
    end = keys - q.shape[-2]
    for block in q.split(QUERY_BLOCK, dim=-2):
        first, end = max(0, end + 1 - window) if window else 0, end + block.shape[-2]
        yield block, slice(first, end), visible_keys(block.shape[-2], end - first, window, q.device)


@tuned("attention")
def attend(q: Tensor, k: Tensor, v: Tensor, window: int = 0) -> Tensor:
    """Causal attention in which the queries [B, H, T, c] belong to the last T of the keys [B, G, S, c]."""
    queries, keys, group = q.shape[2], k.shape[2], q.shape[1] // k.shape[1]
    if q.is_cpu and keys <= 1024:
        # Plain products that skip what a block cannot see beat the CPU's fused kernel, but keep their weights.
        k, v = (x.repeat_interleave(group, dim=1).flatten(0, 1) for x in (k, v))
        blocks = []
        for block, seen, visible in query_blocks(q.flatten(0, 1) * q.shape[-1] ** -0.5, keys, window):
            bias = torch.where(visible, 0.0, -torch.inf).to(v.dtype)
            blocks.append(torch.baddbmm(bias, block, k[:, seen].mT).softmax(-1) @ v[:, seen])
        return torch.cat(blocks, dim=1).unflatten(0, q.shape[:2])
    # is_causal aligns the first query with the first key, which is wrong behind a cache.
    if queries == keys and not 0 < window < keys:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=group > 1)
    if group > 1:  # a GPU's fused kernel for masks takes no groups
        k, v = (x.repeat_interleave(group, dim=1) for x in (k, v))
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
    """`attend`, with more. For the first N keys, `chosen` [B, 1 or H, T, N] takes the place of the window.

    A score falls by its head's slope for each token of distance, and rises by `bonus(queries, keys)`. A head's sink
    is one more score, that has no value.
    """
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    blocks, cached, optional = [], k.shape[2] - q.shape[2], 0 if chosen is None else chosen.shape[3]
    for block, seen, visible in query_blocks(q * q.shape[-1] ** -0.5, k.shape[2], window):
        own = slice(seen.stop - cached - len(visible), seen.stop - cached)
        spans = slice(0, min(optional, seen.start)), seen
        places = torch.cat([torch.arange(span.start, span.stop, device=q.device) for span in spans])
        keys, values = (torch.cat([x[:, :, span] for span in spans], dim=2) for x in (k, v))
        distances = places[-len(visible) :, None] - places
        visible = (distances >= 0) & ((distances < (window or seen.stop)) | (places < optional))
        if chosen is not None:
            picked = chosen[:, :, own, : seen.stop]
            visible = visible & F.pad(picked, (0, len(places) - picked.shape[3]), value=True)
        scores = exact(block @ keys.mT) + torch.where(visible, 0.0, -torch.inf)
        scores = scores if slopes is None else scores - slopes[:, None, None] * distances
        scores = scores + bonus(own, seen) if bonus else scores
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], dim=-1)
        blocks.append(F.dropout(scores.softmax(-1)[..., : len(places)], dropout).to(v.dtype) @ values)
    return torch.cat(blocks, dim=2)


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
        sharing: Sharing = UNSHARED,
    ) -> None:
        super().__init__()
        self.head_dim, self.window, self.rope = head_dim, window, (rope_dim, rope_theta)
        self.xsa, self.sharing = xsa, sharing
        self.q = linear(d_model, n_heads * head_dim, bias)
        self.q_norm = RmsNorm(head_dim) if qk_norm else nn.Identity()
        if "kv" not in sharing.borrows:
            self.k = linear(d_model, n_kv_heads * head_dim, bias)
            self.k_norm = RmsNorm(head_dim) if qk_norm else nn.Identity()
            self.v = linear(d_model, n_kv_heads * head_dim, bias)
        self.gate = linear(min(12, d_model), n_heads, gain=0) if output_gate else None
        self.out = linear(n_heads * head_dim, d_model, bias, gain=0)

    def forward(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        asking = x[:, -context.wanted :]
        first = context.start + x.shape[1] - asking.shape[1]
        q = rotate_halves(self.q_norm(self._heads(self.q(asking))), first, *self.rope)
        if "kv" in self.sharing.borrows:
            k, v = self.sharing.borrowed("kv", context)
        else:
            k, v = rotate_halves(self.k_norm(self._heads(self.k(x))), context.start, *self.rope), self._heads(self.v(x))
            if state is not None:
                k, v = torch.cat([state[0], k], dim=2), torch.cat([state[1], v], dim=2)
            self.sharing.offer("kv", (k, v), context)
            state = k[:, :, -self.window :], v[:, :, -self.window :]
        heads = attend(q, k, v, self.window)  # [B, H, T, c]
        if self.xsa:
            own = F.normalize(exact(v[:, :, -q.shape[2] :]), dim=-1).repeat_interleave(q.shape[1] // v.shape[1], dim=1)
            heads = heads - (heads * own).sum(-1, keepdim=True) * own
        heads = heads.transpose(1, 2)
        if self.gate is not None:
            heads = heads * 2 * self.gate(asking[..., : self.gate.in_features]).sigmoid()[..., None]
        return self.out(heads.flatten(2)), state

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
