"""Cells that turn a current into spikes, or into a rate."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

THRESHOLD = 0.5


def softplus_inverse(value: float) -> float:
    return value + math.log(-math.expm1(-value))


class Spike(torch.autograd.Function):
    """1 above zero, with SuperSpike's surrogate gradient."""

    @staticmethod
    def forward(ctx: Any, excess: Tensor) -> Tensor:
        ctx.save_for_backward(excess)
        return (excess > 0).to(excess.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient / ctx.saved_tensors[0].abs().mul_(10).add_(1).square_()


class Lif(nn.Module):
    """Leaky integrate-and-fire: the spikes in `steps` steps of a constant current, from a membrane at rest."""

    def __init__(self, steps: int = 1) -> None:
        super().__init__()
        self.steps, self.raw_tau = steps, nn.Parameter(torch.tensor(softplus_inverse(1.0)))

    def forward(self, current: Tensor) -> Tensor:
        leak = 1 / (1 + F.softplus(self.raw_tau))
        membrane = current * leak
        total = spikes = Spike.apply(membrane - THRESHOLD)
        for _ in range(self.steps - 1):
            membrane = (membrane * (1 - spikes)).lerp(current, leak)
            spikes = Spike.apply(membrane - THRESHOLD)
            total = total + spikes
        return total


class Rate(nn.Module):
    def forward(self, current: Tensor) -> Tensor:
        return (current - THRESHOLD).sigmoid()
