"""RMSNorm, RoPE and an MLP's activation, from pointwise.c."""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from nightloop.kernels.native import BAND, NORM_EPS, activation_kind, dense, is_bf16, run


class Normalise(torch.autograd.Function):
    """RMSNorm over the last axis. It keeps the inverse of each row's root mean square."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        width = len(weight)
        rows = x.numel() // width
        y = torch.empty_like(x)
        inverses = x.new_empty(rows)
        run("rms_forward", y, inverses, x, weight, rows, width, eps)
        ctx.save_for_backward(x, weight, inverses)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> Any:
        x, weight, inverses = ctx.saved_tensors
        rows = len(inverses)
        width = len(weight)
        d_x = torch.empty_like(x)
        d_weight_by_band = x.new_zeros(math.ceil(rows / BAND), width)
        run("rms_backward", d_x, d_weight_by_band, dense(d_y), x, weight, inverses, rows, width)
        return d_x, d_weight_by_band.sum(0), None


def unit_rms(x: Tensor, weight: Tensor | None = None, eps: float = NORM_EPS) -> Tensor:
    if weight is None:
        weight = x.new_ones(())
    weight = dense(weight, x.shape[-1])
    return Normalise.apply(dense(x), weight, float(eps))


class Rotate(torch.autograd.Function):
    """RoPE on x [batch, length, heads, width]. The gradient is the same rotation in the other direction."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, table: tuple[Tensor, Tensor], neighbours: bool, direction: float) -> Tensor:
        batch, length, heads, width = x.shape
        cos, sin = table
        pairs = cos.shape[1]
        y = torch.empty_like(x)
        run("rotate", y, x, cos, sin, batch * length, length, heads, width, pairs, neighbours, direction, is_bf16(x))
        ctx.reverse = (table, neighbours, -direction)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> Any:
        return Rotate.apply(d_y.contiguous(), *ctx.reverse), None, None, None


@lru_cache(maxsize=16)
def rotation_table(start: int, stride: int, length: int, pairs: int, theta: float) -> tuple[Tensor, Tensor]:
    """Compute the cosines and the sines of RoPE's angles, each [length, pairs]."""
    steps = torch.arange(max(length, pairs), dtype=torch.float32, device="cpu")
    positions = start + stride * steps[:length, None]
    frequencies = theta ** -(steps[:pairs] / pairs)
    angles = positions * frequencies
    return angles.cos(), angles.sin()


def _rotate(x: Tensor, start: int, channels: int, theta: float, stride: int, neighbours: bool) -> Tensor:
    """Rotate x [batch, heads, length, width], or x [batch, length, width] as if it had one head."""
    if x.ndim not in (3, 4) or not 0 < channels <= x.shape[-1]:
        return NotImplemented
    table = rotation_table(start, stride, x.shape[-2], channels // 2, theta)
    if x.ndim == 3:
        return Rotate.apply(x[:, :, None].contiguous(), table, neighbours, 1.0).squeeze(2)
    return Rotate.apply(x.transpose(1, 2).contiguous(), table, neighbours, 1.0).transpose(1, 2)


def rotate_halves(x: Tensor, start: int, channels: int, theta: float) -> Tensor:
    return _rotate(x, start, channels, theta, stride=1, neighbours=False)


def rotate_neighbours(x: Tensor, start: int, channels: int, theta: float, stride: int = 1) -> Tensor:
    return _rotate(x, start, channels, theta, stride, neighbours=True)


class Activate(torch.autograd.Function):
    """An MLP's hidden activations, gated or not, with the inputs clamped at `limit`."""

    @staticmethod
    def forward(ctx: Any, up: Tensor, gate: Tensor | None, kind: int, limit: float) -> Tensor:
        y = torch.empty_like(up)
        ctx.scalars = (up.numel(), kind, limit, is_bf16(up))
        run("hidden_forward", y, up, gate, *ctx.scalars)
        ctx.save_for_backward(up, gate)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> Any:
        up, gate = ctx.saved_tensors
        d_up = torch.empty_like(up)
        d_gate = None if gate is None else torch.empty_like(gate)
        run("hidden_backward", d_up, d_gate, d_y.contiguous(), up, gate, *ctx.scalars)
        return d_up, d_gate, None, None


def mlp_hidden(up: Tensor, gate: Tensor | None, act: nn.Module, clamp: float = 0) -> Tensor:
    kind = activation_kind(act)
    if kind is None:
        return NotImplemented
    dtype = torch.bfloat16 if is_bf16(up) and (gate is None or is_bf16(gate)) else torch.float32
    if gate is not None:
        gate = dense(gate, *up.shape, dtype=dtype)
    return Activate.apply(dense(up, dtype=dtype), gate, kind, float(clamp or math.inf))
