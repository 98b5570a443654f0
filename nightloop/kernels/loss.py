"""The cross-entropy, from loss.c."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nightloop.kernels.native import dense, run


class CrossEntropy(torch.autograd.Function):
    """Each row's cross-entropy in nats. The forward pass computes its gradient too."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        nats = logits.new_empty(len(logits))
        slopes = torch.empty_like(logits)
        run("cross_entropy", nats, slopes, logits, targets, *logits.shape)
        ctx.save_for_backward(slopes)
        return nats

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_nats: Tensor) -> Any:
        [slopes] = ctx.saved_tensors
        return slopes.mul_(d_nats[:, None]), None  # in place, as nothing in a small model is larger


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    if targets.shape != logits.shape[:1] or not 0 <= targets.min() <= targets.max() < logits.shape[1]:
        return NotImplemented
    return CrossEntropy.apply(dense(logits), targets.long().contiguous())
