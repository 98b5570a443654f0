"""What KDA and Mamba have in common."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nightloop.kernels.native import tuned


@tuned("conv")
def silu_conv(padded: Tensor, taps: Tensor, bias: Tensor | None) -> Tensor:
    length = padded.shape[1] - taps.shape[1] + 1
    first, *later = (padded[:, lag : lag + length] * tap for lag, tap in enumerate(taps.T.contiguous()))
    return F.silu(sum(later, first if bias is None else first + bias))


class CausalConv(nn.Module):
    """A depthwise convolution over past tokens, then SiLU. The state is the last inputs that it still reaches."""

    def __init__(self, channels: int, taps: int) -> None:
        super().__init__()
        self.taps = nn.Parameter(torch.empty(channels, taps).uniform_(-(taps**-0.5), taps**-0.5))

    def forward(self, x: Tensor, past: Tensor | None, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        batch, length, channels = x.shape
        padded = torch.cat([x.new_zeros(batch, self.taps.shape[1] - 1, channels) if past is None else past, x], dim=1)
        return silu_conv(padded, self.taps, bias), padded[:, length:]


def step_bias(channels: int) -> Tensor:
    """A bias whose softplus is log-uniform in [0.001, 0.1]."""
    return torch.empty(channels).uniform_(math.log(0.001), math.log(0.1)).exp().expm1().log()
