"""What KDA and Mamba have in common."""

import math

import torch
from torch import Tensor, nn


class CausalConv(nn.Module):
    """A depthwise convolution over past tokens. The state is the last inputs that it still reaches."""

    def __init__(self, channels: int, taps: int) -> None:
        super().__init__()
        self.taps = nn.Parameter(torch.empty(channels, taps).uniform_(-(taps**-0.5), taps**-0.5))

    def forward(self, x: Tensor, past: Tensor | None) -> tuple[Tensor, Tensor]:
        batch, length, channels = x.shape
        padded = torch.cat([x.new_zeros(batch, self.taps.shape[1] - 1, channels) if past is None else past, x], dim=1)
        first, *later = (padded[:, lag : lag + length] * tap for lag, tap in enumerate(self.taps.T.contiguous()))
        return sum(later, first), padded[:, length:]


def step_bias(channels: int) -> Tensor:
    """A bias whose softplus is log-uniform in [0.001, 0.1]."""
    return torch.empty(channels).uniform_(math.log(0.001), math.log(0.1)).exp().expm1().log()
