import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nightloop.models.modules.norms import RmsNorm
from nightloop.models.modules.parts import Context, State, linear


def rotate(x: Tensor, start: int, channels: int, theta: float) -> Tensor:
    """RoPE on the first `channels` of x [B, H, T, c], pairing channel i with i + channels/2."""
    if channels == 0:
        return x
    exact = torch.promote_types(x.dtype, torch.float32)  # bf16 cannot count past 256
    positions = torch.arange(start, start + x.shape[-2], device=x.device, dtype=exact)
    rates = theta ** -(torch.arange(0, channels, 2, device=x.device, dtype=exact) / channels)
    angles = positions[:, None] * rates
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    a, b, rest = x.split([channels // 2, channels // 2, x.shape[-1] - channels], dim=-1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos, rest], dim=-1)


def attend(q: Tensor, k: Tensor, v: Tensor, window: int = 0) -> Tensor:
    """Causal attention in which the queries [B, H, T, c] belong to the last T of the keys [B, G, S, c]."""
    queries, keys, grouped = q.shape[2], k.shape[2], q.shape[1] != k.shape[1]
    in_blocks = q.is_cpu and keys <= 1024
    if queries == keys and not 0 < window < keys and not in_blocks:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=grouped)
    # is_causal would align the first query with the first key, which is wrong behind a cache.
    visible = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
    if window:
        visible = visible.triu(keys - queries - window + 1)
    if not in_blocks:
        return F.scaled_dot_product_attention(q, k, v, attn_mask=visible, enable_gqa=grouped)

    # On a CPU, plain products that skip the keys which a block of queries cannot see beat the fused kernel.
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1).flatten(0, 1) for x in (k, v))
    mask = torch.where(visible, 0.0, -torch.inf).to(v.dtype)
    blocks, end = [], keys - queries
    for rows, hidden in zip((q * q.shape[-1] ** -0.5).flatten(0, 1).split(128, dim=1), mask.split(128), strict=True):
        seen = slice(max(0, end + 1 - window) if window else 0, end := end + rows.shape[1])
        blocks.append(torch.baddbmm(hidden[:, seen], rows, k[:, seen].mT).softmax(-1) @ v[:, seen])
    return torch.cat(blocks, dim=1).unflatten(0, q.shape[:2])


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
    ) -> None:
        super().__init__()
        self.head_dim, self.window, self.rope_dim, self.rope_theta = head_dim, window, rope_dim, rope_theta
        self.q = linear(d_model, n_heads * head_dim, bias)
        self.k = linear(d_model, n_kv_heads * head_dim, bias)
        self.v = linear(d_model, n_kv_heads * head_dim, bias)
        self.out = linear(n_heads * head_dim, d_model, bias, gain=0)
        self.q_norm = RmsNorm(head_dim) if qk_norm else nn.Identity()
        self.k_norm = RmsNorm(head_dim) if qk_norm else nn.Identity()

    def forward(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        q, k, v = (p(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for p in (self.q, self.k, self.v))
        q = rotate(self.q_norm(q), context.start, self.rope_dim, self.rope_theta)
        k = rotate(self.k_norm(k), context.start, self.rope_dim, self.rope_theta)
        if state is not None:
            k, v = torch.cat([state[0], k], dim=2), torch.cat([state[1], v], dim=2)
        heads = attend(q, k, v, self.window)  # [B, H, T, c]
        if self.window:
            k, v = k[:, :, -self.window :], v[:, :, -self.window :]
        return self.out(heads.transpose(1, 2).flatten(2)), (k, v)
