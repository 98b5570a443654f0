"""The clipping of gradients, from optimizer.c."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nightloop.kernels.native import run


def clip_gradients(first: Tensor, weights: Sequence[Tensor], limit: float) -> object:
    gradients = [gradient for weight in weights if (gradient := weight.grad) is not None]
    if not all(map(_is_dense, gradients)):
        return NotImplemented
    table = first.new_tensor([(gradient.data_ptr(), gradient.numel()) for gradient in gradients], dtype=torch.int64)
    run("clip_gradients", table, len(gradients), float(limit))
    return None


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.is_cpu and tensor.is_contiguous() and tensor.dtype == torch.float32
