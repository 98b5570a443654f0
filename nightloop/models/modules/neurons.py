"""Cells that turn a current into spikes, or into a rate."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

THRESHOLD = 0.5
SURROGATE_STEEPNESS = 10


def softplus_inverse(value: float) -> float:
    return value + math.log(-math.expm1(-value))


class Spike(torch.autograd.Function):
    """A step from 0 to 1 at zero. Its gradient is SuperSpike's surrogate, 1 / (1 + steepness |x|)²."""

    @staticmethod
    def forward(ctx: Any, excess: Tensor) -> Tensor:
        ctx.save_for_backward(excess)
        return (excess > 0).to(excess.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        [excess] = ctx.saved_tensors
        return gradient / excess.abs().mul_(SURROGATE_STEEPNESS).add_(1).square_()


class Leaky(nn.Module):
    """Cells with a membrane, which moves towards their current with a learned time constant τ. It starts at 2."""

    def __init__(self) -> None:
        super().__init__()
        self.raw_tau = nn.Parameter(torch.tensor(softplus_inverse(1.0)))

    def leak(self) -> Tensor:
        """Give 1 / τ, which is how much of the way the membrane moves in a step."""
        return 1 / (1 + F.softplus(self.raw_tau))


class Integrator(Leaky):
    """Leaky integrate-and-fire cells whose membrane is carried on, by their caller. They are given that membrane."""

    def forward(self, membrane: Tensor) -> Tensor:
        return Spike.apply(membrane - THRESHOLD)


class Lif(Leaky):
    """Leaky integrate-and-fire cells. They count their spikes in `steps` steps of a constant current, from rest."""

    def __init__(self, steps: int = 1) -> None:
        super().__init__()
        self.steps = steps

    def forward(self, current: Tensor) -> Tensor:
        leak = self.leak()
        membrane = current * leak
        spikes = Spike.apply(membrane - THRESHOLD)
        total = spikes
        for _ in range(self.steps - 1):
            membrane = membrane * (1 - spikes)  # a spike resets it
            membrane = membrane.lerp(current, leak)
            spikes = Spike.apply(membrane - THRESHOLD)
            total = total + spikes
        return total


class Rate(nn.Module):
    """Cells whose output is a smooth firing rate between 0 and 1."""

    def forward(self, current: Tensor) -> Tensor:
        return (current - THRESHOLD).sigmoid()
