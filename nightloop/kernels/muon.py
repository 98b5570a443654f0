"""Muon's step, from muon.c."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nightloop.kernels.native import run

MOST_ROWS, MOST_COLUMNS = 256, 1024
"""Larger matrices leave a core's cache, and BLAS does better."""


def muon_step(
    momentum: Tensor,
    weights: Sequence[Tensor],
    rounds: Sequence[Sequence[float]],
    beta: float,
    kept: float,
    step: float,
    precision: torch.dtype,
) -> object:
    count, rows, columns = momentum.shape
    tensors = [one for weight in weights for one in (weight, weight.grad) if one is not None]
    fit = all(one.is_cpu and one.is_contiguous() and one.dtype == torch.float32 for one in tensors)
    if not fit or precision != torch.float32 or rows > MOST_ROWS or columns > MOST_COLUMNS:
        return NotImplemented
    matrices = [
        (weight.data_ptr() + offset, 0 if weight.grad is None else weight.grad.data_ptr() + offset, tall)
        for weight in weights
        for tall in [weight.shape[-2] > weight.shape[-1]]
        for offset in range(0, weight.nbytes, 4 * rows * columns)
    ]
    if len(matrices) != count or any(sorted(weight.shape[-2:]) != [rows, columns] for weight in weights):
        raise ValueError(f"a momentum of {list(momentum.shape)} is not that of these weights")
    table, terms = momentum.new_tensor(matrices, dtype=torch.int64), momentum.new_tensor(rounds)
    run("muon_step", momentum, table, terms, len(rounds), *momentum.shape, float(beta), float(kept), float(step))
    return None
