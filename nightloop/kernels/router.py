"""A mixture's routing, from router.c."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nightloop.kernels.native import are_indices, dense, run

SCORINGS = ("softmax", "sigmoid", "sqrt_softplus")
"""In the order of router.c."""


class Route(torch.autograd.Function):
    """The weights of each token's experts, and the imbalance. Given a `bias`, it first fills in `chosen`."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, bias: Tensor | None, chosen: Tensor, scoring: int, scale: float, with_imbalance: bool
    ) -> tuple[Tensor, Tensor | None]:
        weights = logits.new_empty(chosen.shape)
        imbalance = logits.new_empty(()) if with_imbalance else None
        scores = torch.empty_like(logits)
        loads = logits.new_zeros(logits.shape[1])
        ctx.scalars = (*logits.shape, chosen.shape[1], scoring, scale)
        run("route_forward", weights, chosen, imbalance, scores, loads, logits, bias, *ctx.scalars)
        ctx.save_for_backward(weights, chosen, scores, loads, logits)
        return weights, imbalance

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_weights: Tensor, d_imbalance: Tensor | None) -> Any:
        saved = ctx.saved_tensors
        *_, logits = saved
        d_logits = torch.zeros_like(logits)
        run("route_backward", d_logits, dense(d_weights), d_imbalance, *saved, *ctx.scalars)
        return d_logits, None, None, None, None, None


def route(
    logits: Tensor, bias: Tensor, assigned: Tensor | None, count: int, scoring: str, scale: float, with_imbalance: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    tokens, experts = logits.shape
    if scoring not in SCORINGS or not 0 < count <= experts:
        return NotImplemented
    if assigned is None:
        chosen = logits.new_empty(tokens, count, dtype=torch.long)
    elif assigned.shape == (tokens, count) and are_indices(assigned, experts):
        chosen = assigned.long().contiguous()
    else:
        return NotImplemented
    choice_bias = dense(bias, experts) if assigned is None else None
    options = (SCORINGS.index(scoring), float(scale), with_imbalance)
    weights, imbalance = Route.apply(dense(logits), choice_bias, chosen, *options)
    return chosen, weights, imbalance
