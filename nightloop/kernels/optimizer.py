"""The clipping of gradients, from optimizer.c."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nightloop.kernels.native import is_dense, run


def clip_gradients(first: Tensor, weights: Sequence[Tensor], limit: float) -> object:
    gradients = [gradient for weight in weights if (gradient := weight.grad) is not None]
    if not all(map(is_dense, gradients)):
        return NotImplemented
    table = first.new_tensor([(gradient.data_ptr(), gradient.numel()) for gradient in gradients], dtype=torch.int64)
    run("clip_gradients", table, len(gradients), float(limit))
    return None
