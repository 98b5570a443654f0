"""Rotary position codes, in the two layouts in use. They differ only by a permutation of channels."""

import torch
from torch import Tensor

from nightloop.kernels.native import tuned
from nightloop.models.modules.parts import exact


def turn(a: Tensor, b: Tensor, first: int, theta: float, stride: int = 1) -> tuple[Tensor, Tensor]:
    """Turn each pair (a, b), both [..., T, pairs], by its position `first + stride * t` times the pair's rate."""
    length, pairs = a.shape[-2:]
    steps = torch.arange(max(length, pairs), device=a.device, dtype=exact(a[:0]).dtype)  # bf16 cannot count past 256
    angles = (first + stride * steps[:length, None]) * theta ** -(steps[:pairs] / pairs)
    cos, sin = angles.cos().to(a.dtype), angles.sin().to(a.dtype)
    return a * cos - b * sin, a * sin + b * cos


@tuned("pointwise")
def rotate_halves(x: Tensor, start: int, channels: int, theta: float) -> Tensor:
    """Llama's layout, on the first `channels` of x [..., T, c]: i is paired with i + channels/2."""
    if channels == 0:
        return x
    a, b, rest = x.split([channels // 2, channels // 2, x.shape[-1] - channels], dim=-1)
    return torch.cat([*turn(a, b, start, theta), rest], dim=-1)


@tuned("pointwise")
def rotate_neighbours(x: Tensor, start: int, channels: int, theta: float, stride: int = 1) -> Tensor:
    """DeepSeek's layout, on the last `channels` of x [..., T, c]: 2i is paired with 2i + 1."""
    if channels == 0:
        return x
    rest, turned = x.split([x.shape[-1] - channels, channels], dim=-1)
    pairs = turn(turned[..., 0::2], turned[..., 1::2], start, theta, stride)
    return torch.cat([rest, torch.stack(pairs, dim=-1).flatten(-2)], dim=-1)
