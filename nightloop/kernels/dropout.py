"""Dropout, from dropout.c. Torch draws its mask one entry at a time, which takes much of a small model's step."""

from typing import Any

import torch
from torch import Tensor

from nightloop.kernels.native import is_bf16, run


class Drop(torch.autograd.Function):
    """Dropout with the mask of a seed. The gradient is dropped in the same way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, share: float, seed: int) -> Tensor:
        y = torch.empty_like(x)
        run("drop", y, x, x.numel(), share, seed, is_bf16(x))
        ctx.mask = (share, seed)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> Any:
        return Drop.apply(d_y.contiguous(), *ctx.mask), None, None


def drop(x: Tensor, share: float) -> Tensor:
    if not (0 < share < 1 and x.is_floating_point()):
        return NotImplemented
    seed = int(torch.randint(2**62, (), device="cpu"))  # from torch's generator, which a checkpoint holds
    return Drop.apply(x.contiguous(), float(share), seed)
