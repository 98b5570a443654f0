"""The mixing of a token's slots in the liquid layer, from lateral.c."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nightloop.kernels.native import dense, run

STRETCH = 256
"""The tokens of a task, as in lateral.c."""
LARGEST_SIDE = 64
"""With more slots than this, or wider ones, a tile leaves a core's cache, and torch's products are large enough."""


class MixSlots(torch.autograd.Function):
    """Mixes h [slots, tokens, width]. The parameters are the folded maps, the coupling and the ring's gain."""

    @staticmethod
    def forward(ctx: Any, h: Tensor, *parameters: Tensor) -> Tensor:
        y = torch.empty_like(h)
        ctx.shape = torch.tensor(h.shape, device="cpu")
        run("lateral_forward", y, h, *parameters, ctx.shape)
        ctx.save_for_backward(h, *parameters)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> Any:
        h, *parameters = ctx.saved_tensors
        sizes = [parameter.numel() for parameter in parameters]
        d_h = torch.empty_like(h)
        by_stretch = h.new_empty(math.ceil(h.shape[1] / STRETCH), sum(sizes))
        run("lateral_backward", d_h, by_stretch, dense(d_y), h, *parameters, ctx.shape)
        return d_h, *map(Tensor.view_as, by_stretch.sum(0).split(sizes), parameters)


def mix_slots(h: Tensor, maps: list[Tensor], coupling: Tensor, ring_gain: Tensor, attention_gain: Tensor) -> Tensor:
    slots, _, width = h.shape
    are_square = all(weight.shape == (width, width) for weight in maps)
    are_scalars = ring_gain.numel() == attention_gain.numel() == 1
    if max(slots, width) > LARGEST_SIDE or not (are_square and are_scalars):
        return NotImplemented
    left, right, q, k, v, out = maps
    with torch.autocast("cpu", enabled=False):
        folded = torch.stack([left, right, k.T @ q * width**-0.5, attention_gain * out @ v])
    return MixSlots.apply(dense(h), dense(folded), dense(coupling, slots, slots), dense(ring_gain))
