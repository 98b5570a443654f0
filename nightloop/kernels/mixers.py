"""mHC's weights for reading, writing and remixing its streams, from mixers.c."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nightloop.kernels.native import BAND, dense, run

PARTS = 3
"""The parts of a token's logits, as in mixers.c."""


class MixingWeights(torch.autograd.Function):
    """The three kinds of weights. The backward pass repeats the forward one, so only the inputs are kept."""

    @staticmethod
    def forward(
        ctx: Any, raw: Tensor, scale: Tensor, bias: Tensor, streams: int, divisions: int, floor: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        tokens = raw.shape[:-1]
        read = raw.new_empty(*tokens, streams)
        write = raw.new_empty(*tokens, streams)
        matrix = raw.new_empty(*tokens, streams, streams)
        ctx.scalars = (tokens.numel(), streams, divisions, floor)
        run("mixers_forward", read, write, matrix, raw, scale, bias, *ctx.scalars)
        ctx.save_for_backward(raw, scale, bias)
        return read, write, matrix

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *d_weights: Tensor) -> Any:
        raw, scale, bias = ctx.saved_tensors
        bands = math.ceil(raw.shape[:-1].numel() / BAND)
        d_raw = torch.empty_like(raw)
        d_scale_by_band = raw.new_zeros(bands, len(scale))
        d_bias_by_band = raw.new_zeros(bands, len(bias))
        inputs = (*map(dense, d_weights), raw, scale, bias)
        run("mixers_backward", d_raw, d_scale_by_band, d_bias_by_band, *inputs, *ctx.scalars)
        return d_raw, d_scale_by_band.sum(0), d_bias_by_band.sum(0), None, None, None


def mixing_weights(
    raw: Tensor, scale: Tensor, bias: Tensor, streams: int, rounds: int, floor: float
) -> tuple[Tensor, Tensor, Tensor]:
    logits = (2 + streams) * streams
    divisions = max(1, 2 * rounds - 1)  # the first round divides only the columns
    raw = dense(raw, *raw.shape[:-1], logits)
    return MixingWeights.apply(raw, dense(scale, PARTS), dense(bias, logits), streams, divisions, float(floor))
