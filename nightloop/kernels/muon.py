"""Muon's step, from muon.c."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nightloop.kernels.native import is_dense, run
from nightloop.kernels.product import suits_product


def muon_step(
    momentum: Tensor,
    weights: Sequence[Tensor],
    rounds: Sequence[Sequence[float]],
    beta: float,
    kept: float,
    step: float,
    precision: torch.dtype,
    cautious: bool = False,
) -> object:
    count, rows, columns = momentum.shape
    is_bf16 = precision == torch.bfloat16
    if not suits_product(rows, columns, is_bf16):
        return NotImplemented
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    if not all(map(is_dense, [*weights, *gradients])):
        return NotImplemented

    matrices = []
    for weight in weights:
        matrices += _matrices_in(weight)
    if len(matrices) != count or any(sorted(weight.shape[-2:]) != [rows, columns] for weight in weights):
        raise ValueError(f"a momentum of {list(momentum.shape)} is not that of these weights")
    table = momentum.new_tensor(matrices, dtype=torch.int64)
    coefficients = momentum.new_tensor(rounds)
    kept_growing = 1.0 if cautious else kept
    scalars = (float(beta), float(kept), float(step), float(kept_growing))
    run("muon_step", momentum, table, coefficients, len(rounds), count, rows, columns, is_bf16, *scalars)
    return None


def _matrices_in(weight: Tensor) -> list[tuple[int, int, bool]]:
    """List each matrix of a weight as muon.c wants it: its address, its gradient's or 0, and whether it is tall."""
    rows, columns = weight.shape[-2:]
    matrices = []
    for offset in range(0, weight.nbytes, rows * columns * weight.itemsize):
        gradient_address = 0 if weight.grad is None else weight.grad.data_ptr() + offset
        matrices.append((weight.data_ptr() + offset, gradient_address, rows > columns))
    return matrices
