"""Learned mixes of two tensors."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nightloop.kernels.native import tuned


@tuned("mixes")
def weighted_sum(x: Tensor, x_weight: Tensor | None, y: Tensor, y_weight: Tensor) -> Tensor:
    """Add two tensors, each times a weight that is one number. An `x_weight` of None is 1."""
    if x_weight is None:
        return x + y_weight * y
    return torch.addcmul(x_weight * x, y_weight, y)


@tuned("mixes")
def add_gated(values: Tensor, added: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
    """Add to values [..., H * c] others, each head of which a gate scales by 0 to 2. It maps the inputs by `weight`."""
    gates = 2 * F.linear(inputs, weight).sigmoid()  # [..., H]
    gated = added.unflatten(-1, (len(weight), -1)) * gates[..., None]
    return values + gated.flatten(-2).to(values.dtype)
