"""The learned mix of two tensors that several mechanisms use."""

import torch
from torch import Tensor

from nightloop.kernels.native import tuned


@tuned("mixes")
def weighted_sum(x: Tensor, x_weight: Tensor | None, y: Tensor, y_weight: Tensor) -> Tensor:
    """Add two tensors, each times a weight that is one number. An `x_weight` of None is 1."""
    if x_weight is None:
        return x + y_weight * y
    return torch.addcmul(x_weight * x, y_weight, y)
