"""The soft cap on logits and their cross-entropy, from loss.c."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nightloop.kernels.native import are_indices, dense, is_bf16, run


class Cap(torch.autograd.Function):
    """Logits that are capped softly, in fp32. The backward pass computes them again, which beats reading them."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, cap: float) -> Tensor:
        capped = torch.empty_like(logits, dtype=torch.float32)
        width = logits.shape[-1]
        ctx.scalars = (is_bf16(logits), cap, logits.numel() // width, width)
        run("cap_forward", capped, logits, *ctx.scalars)
        ctx.save_for_backward(logits)
        return capped

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_capped: Tensor) -> Any:
        [logits] = ctx.saved_tensors
        d_logits = torch.empty_like(logits)
        run("cap_backward", d_logits, dense(d_capped), logits, *ctx.scalars)
        return d_logits, None


def cap_softly(logits: Tensor, cap: float) -> Tensor:
    return Cap.apply(logits.contiguous(), float(cap))


class Losses(torch.autograd.Function):
    """The losses `nats` [rows] of some `inputs`, whose kernel has also given the `gradients` of the mean loss.

    Each row's loss depends on that row of the inputs alone.
    """

    @staticmethod
    def forward(ctx: Any, nats: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return nats.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_nats: Tensor) -> Any:
        gradients = ctx.saved_tensors
        rows = len(d_nats)
        is_mean = (d_nats == 1 / rows).all()
        if not is_mean:
            weights = rows * d_nats[:, None]
            gradients = [(weights * gradient.view(rows, -1)).view_as(gradient) for gradient in gradients]
        return None, None, *gradients


def are_targets_of(logits: Tensor, targets: Tensor) -> bool:
    """Tell whether there is one target for each row of the logits, and each is a token that they have."""
    return targets.shape == logits.shape[:-1] and are_indices(targets, logits.shape[-1])


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    if logits.ndim != 2 or not are_targets_of(logits, targets):
        return NotImplemented
    logits = logits.contiguous()
    nats = logits.new_empty(len(logits), dtype=torch.float32)
    d_logits = torch.empty_like(logits)
    run("cross_entropy", nats, d_logits, logits, targets.long().contiguous(), is_bf16(logits), *logits.shape)
    return Losses.apply(nats, [d_logits], logits)
