"""The norm, the rotation, the gate and the loss, from pointwise.c."""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from nightloop.kernels.native import BAND, activation_kind, dense, run


class Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        y, inverses = torch.empty_like(x), x.new_empty(x.numel() // len(weight))
        run("rms_forward", y, inverses, x, weight, len(inverses), len(weight), eps)
        ctx.save_for_backward(x, weight, inverses)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> Any:
        x, weight, inverses = ctx.saved_tensors
        d_x, d_weights = torch.empty_like(x), x.new_zeros(math.ceil(len(inverses) / BAND), len(weight))
        run("rms_backward", d_x, d_weights, dense(d_y), x, weight, inverses, len(inverses), len(weight))
        return d_x, d_weights.sum(0), None


def unit_rms(x: Tensor, weight: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    weight = dense(x.new_ones(()) if weight is None else weight, x.shape[-1])
    return Normalise.apply(dense(x), weight, float(eps))


class Rotate(torch.autograd.Function):
    """x is [batch, length, heads, width]. The gradient is the same turn, the other way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, table: tuple[Tensor, Tensor], neighbours: bool, sense: float) -> Tensor:
        y, (batch, *rest), ctx.back = torch.empty_like(x), x.shape, (table, neighbours, -sense)
        run("rotate", y, x, *table, batch * rest[0], *rest, table[0].shape[1], neighbours, sense)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> Any:
        return Rotate.apply(dense(d_y), *ctx.back), None, None, None


@lru_cache(maxsize=16)
def _turns(first: int, stride: int, length: int, pairs: int, theta: float) -> tuple[Tensor, Tensor]:
    steps = torch.arange(max(length, pairs), dtype=torch.float32, device="cpu")
    angles = (first + stride * steps[:length, None]) * theta ** -(steps[:pairs] / pairs)
    return angles.cos(), angles.sin()


def _rotate(x: Tensor, start: int, channels: int, theta: float, stride: int, neighbours: bool) -> Tensor:
    if x.ndim not in (3, 4) or not 0 < channels <= x.shape[-1]:
        return NotImplemented
    by_time = x.transpose(1, 2) if x.ndim == 4 else x[:, :, None]
    y = Rotate.apply(dense(by_time), _turns(start, stride, x.shape[-2], channels // 2, theta), neighbours, 1.0)
    return y.transpose(1, 2) if x.ndim == 4 else y.squeeze(2)


def rotate_halves(x: Tensor, start: int, channels: int, theta: float) -> Tensor:
    return _rotate(x, start, channels, theta, 1, neighbours=False)


def rotate_neighbours(x: Tensor, start: int, channels: int, theta: float, stride: int = 1) -> Tensor:
    return _rotate(x, start, channels, theta, stride, neighbours=True)


class Hidden(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, up: Tensor, gate: Tensor | None, kind: int, limit: float) -> Tensor:
        y, ctx.how = torch.empty_like(up), (up.numel(), kind, limit)
        run("hidden_forward", y, up, gate, *ctx.how)
        ctx.save_for_backward(up, gate)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> Any:
        d_up, d_gate = (x if x is None else torch.empty_like(x) for x in ctx.saved_tensors)
        run("hidden_backward", d_up, d_gate, dense(d_y), *ctx.saved_tensors, *ctx.how)
        return d_up, d_gate, None, None


def mlp_hidden(up: Tensor, gate: Tensor | None, act: nn.Module, clamp: float = 0) -> Tensor:
    if (kind := activation_kind(act)) is None or up.dtype != torch.float32:  # widening bf16 takes the passes it saves
        return NotImplemented
    return Hidden.apply(dense(up), gate if gate is None else dense(gate, *up.shape), kind, float(clamp or math.inf))


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        nats, slopes = logits.new_empty(len(logits)), torch.empty_like(logits)
        run("cross_entropy", nats, slopes, logits, targets, *logits.shape)
        ctx.save_for_backward(slopes)
        return nats

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_nats: Tensor) -> Any:
        return ctx.saved_tensors[0] * d_nats[:, None], None


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    if targets.shape != logits.shape[:1] or not 0 <= targets.min() <= targets.max() < logits.shape[1]:
        return NotImplemented
    return CrossEntropy.apply(dense(logits), targets.long().contiguous())
