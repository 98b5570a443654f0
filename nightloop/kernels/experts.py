"""A mixture's routed experts, from experts.c. Those that are too large for it have BLAS write each product in place."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from nightloop.kernels.native import activation_kind, are_indices, dense, in_whole_vectors, run
from nightloop.kernels.product import suits_product
from nightloop.kernels.structs import struct_of


def _sorted_by_expert(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sort the choices into rows. Give each row's choice, each choice's row, and where each expert's rows begin."""
    choice_of_row = torch.empty_like(chosen)
    row_of_choice = torch.empty_like(chosen)
    first_row = chosen.new_zeros(experts + 1)
    run("sort_choices", choice_of_row, row_of_choice, first_row, chosen, chosen.numel(), experts)
    return choice_of_row, row_of_choice, first_row


class RoutedExperts(torch.autograd.Function):
    """The weighted sum of each token's chosen experts. If `will_learn`, it keeps the outputs of `up` and `gate`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        up: Tensor,
        gate: Tensor | None,
        down: Tensor,
        chosen: Tensor,
        kind: int,
        limit: float,
        precision: torch.dtype,
        will_learn: bool,
    ) -> Tensor:
        experts, hidden, width = up.shape
        rows = chosen.numel()
        projections = 1 if gate is None else 2
        kept = x.new_empty(rows, projections, hidden, dtype=precision) if will_learn else None
        tensors = (x, weights, up, gate, down, *_sorted_by_expert(chosen, experts), kept)
        ctx.numbers = (*chosen.shape, experts, width, hidden, kind, precision == torch.bfloat16)
        ctx.limit = limit
        y = torch.empty_like(x)
        mixture = struct_of([tensors, ctx.numbers])  # as in experts.c
        run("experts_forward", y, x.new_empty(rows, width), mixture, limit)
        ctx.save_for_backward(*tensors)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> Any:
        tensors = ctx.saved_tensors
        x, weights, up, gate, down, *_ = tensors
        gradients = [None if one is None else torch.empty_like(one) for one in (x, weights, up, gate, down)]
        d_rows = x.new_empty(weights.numel(), x.shape[1])
        run("experts_backward", *gradients, d_rows, dense(d_y), struct_of([tensors, ctx.numbers]), ctx.limit)
        return *gradients, None, None, None, None, None


def routed_experts(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    up: Tensor,
    gate: Tensor | None,
    down: Tensor,
    act: nn.Module,
    clamp: float,
) -> Tensor:
    tokens, width = x.shape
    experts, hidden, _ = up.shape
    kind = activation_kind(act)
    is_bf16 = torch.is_autocast_enabled("cpu")
    if kind is None or not suits_product(hidden, width, is_bf16) or not are_indices(chosen, experts):
        return NotImplemented

    def padded(matrices: Tensor, rows: int, columns: int) -> Tensor:
        return in_whole_vectors(dense(matrices, experts, rows, columns), axes=2)

    each = chosen.shape[1]
    y = RoutedExperts.apply(
        in_whole_vectors(x),
        dense(weights, tokens, each),
        padded(up, hidden, width),
        None if gate is None else padded(gate, hidden, width),
        padded(down, width, hidden),
        chosen.expand(tokens, each).long().contiguous(),
        kind,
        float(clamp or math.inf),
        torch.bfloat16 if is_bf16 else torch.float32,
        torch.is_grad_enabled(),
    )
    return y if y.shape == x.shape else y[:, :width]


def _products(x: Tensor, matrices: Tensor, counts: list[int]) -> Tensor:
    y = x.new_empty(len(x), matrices.shape[2])
    for rows, matrix, out in zip(x.split(counts), matrices, y.split(counts), strict=True):
        torch.mm(rows, matrix, out=out)
    return y


class GroupedLinear(torch.autograd.Function):
    """Sends each group of rows of x through a linear map of its own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, counts: list[int]) -> Tensor:
        ctx.counts = counts
        ctx.save_for_backward(x, weight)
        return _products(x, weight.mT, counts)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        d_weight = weight.new_empty(weight.shape)
        for d_rows, rows, out in zip(d_y.split(ctx.counts), x.split(ctx.counts), d_weight, strict=True):
            torch.mm(d_rows.T, rows, out=out)
        return _products(d_y, weight, ctx.counts), d_weight, None


def grouped_linear(x: Tensor, weight: Tensor, counts: list[int]) -> Tensor:
    if torch.is_autocast_enabled("cpu"):
        return NotImplemented
    return GroupedLinear.apply(x, weight, counts)
