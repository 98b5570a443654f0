"""Learned mixes of two tensors, from mixes.c."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nightloop.kernels.native import BAND, dense, is_bf16, run


class WeightedSum(torch.autograd.Function):
    """x_weight * x + y_weight * y, where each weight is one number. An `x_weight` of None is 1."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, x_weight: Tensor | None, y: Tensor, y_weight: Tensor) -> Tensor:
        total = torch.empty_like(x)
        ctx.sizes = (x.numel() // x.shape[-1], x.shape[-1])
        ctx.weights = [None if weight is None else weight.item() for weight in (x_weight, y_weight)]
        run("weighted_sum_forward", total, x, y, *(1.0 if one is None else one for one in ctx.weights), *ctx.sizes)
        ctx.save_for_backward(None if x_weight is None else x, y)
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_total: Tensor) -> Any:
        d_total = dense(d_total)
        rows, width = ctx.sizes
        gradients = []
        for term, weight in zip(ctx.saved_tensors, ctx.weights, strict=True):
            if weight is None:
                gradients += [d_total, None]
                continue
            d_term = torch.empty_like(term)
            d_weight_by_band = term.new_empty(math.ceil(rows / BAND))
            run("weighted_sum_backward", d_term, d_weight_by_band, d_total, term, weight, rows, width)
            gradients += [d_term, d_weight_by_band.sum()]
        return tuple(gradients)


def weighted_sum(x: Tensor, x_weight: Tensor | None, y: Tensor, y_weight: Tensor) -> Tensor:
    weights = [weight for weight in (x_weight, y_weight) if weight is not None]
    if x.shape != y.shape or any(weight.ndim for weight in weights):
        return NotImplemented
    return WeightedSum.apply(dense(x), x_weight, dense(y), y_weight)


class Smear(torch.autograd.Function):
    """Each vector of x [B, T, d], moved towards the one before it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, earlier: Tensor, shares: Tensor) -> Tensor:
        batch, length, width = x.shape
        y = torch.empty_like(x)
        run("smear_forward", y, x, earlier, shares, batch * length, length, width)
        ctx.save_for_backward(x, earlier, shares)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> Any:
        x, earlier, shares = ctx.saved_tensors
        batch, length, width = x.shape
        d_x = torch.empty_like(x)
        d_shares_by_band = x.new_zeros(math.ceil(batch * length / BAND), width)
        run("smear_backward", d_x, d_shares_by_band, dense(d_y), x, earlier, shares, batch * length, length, width)
        d_earlier = d_y[:, :1] * shares if ctx.needs_input_grad[1] else None
        return d_x, d_earlier, d_shares_by_band.sum(0)


def blend_with_previous(x: Tensor, earlier: Tensor, shares: Tensor) -> Tensor:
    batch, _, width = x.shape
    return Smear.apply(dense(x), dense(earlier, batch, 1, width), dense(shares, width))


class AddGated(torch.autograd.Function):
    """Values plus other vectors, head by head times a gate of the inputs. The sum has the values' type."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, added: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
        heads, channels = weight.shape
        rows = inputs.numel() // channels
        y = torch.empty_like(values)
        gates = added.new_empty(rows, heads)
        ctx.scalars = (is_bf16(values), rows, heads, values.shape[-1] // heads, channels)
        run("add_gated_forward", y, gates, values, added, inputs, weight, *ctx.scalars)
        ctx.save_for_backward(gates, added, inputs, weight)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> Any:
        gates, added, inputs, weight = saved = ctx.saved_tensors
        d_added = torch.empty_like(added)
        d_inputs = torch.zeros_like(inputs)
        d_weight_by_band = weight.new_zeros(math.ceil(len(gates) / BAND), *weight.shape)
        d_y = d_y.contiguous()
        run("add_gated_backward", d_added, d_inputs, d_weight_by_band, d_y, *saved, *ctx.scalars)
        return d_y, d_added, d_inputs, d_weight_by_band.sum(0)


def add_gated(values: Tensor, added: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
    heads, channels = weight.shape
    if values.shape[-1] % heads:
        return NotImplemented
    inputs = dense(inputs, *values.shape[:-1], channels)
    return AddGated.apply(values.contiguous(), dense(added, *values.shape), inputs, dense(weight))
