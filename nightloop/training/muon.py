"""Muon: steps along the orthogonalised Nesterov momentum (Jordan et al. 2024), scaled to AdamW's step size."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from nightloop.kernels.native import tuned

ADAMW_UPDATE_RMS = 0.2
"""The usual size of an entry of AdamW's update. An entry of an orthogonal matrix has 1 / sqrt(columns)."""
Rounds = Sequence[tuple[float, float, float]]
QUICK: Rounds = ((6.9295, -18.4579, 12.9008), (2.6844, -1.932, 0.4213))
THOROUGH: Rounds = (
    (8.0188, -21.7378, 15.2753),
    (3.9143, -2.7178, 0.4891),
    (3.4964, -2.5216, 0.4827),
    (2.5334, -1.8139, 0.4094),
)
"""Each is the odd quintic nearest to 1 on the range that the last one leaves, with room for bf16's rounding (the method
of Amsel et al. 2025). QUICK takes [0.04, 1] to within 0.3 of 1, and THOROUGH does so for [0.003, 1]."""


def orthogonalise(matrices: Tensor, rounds: Rounds) -> Tensor:
    """Push the singular values of each wide matrix [N, rows, columns] towards 1 (Newton-Schulz)."""
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for number, (a, b, c) in enumerate(rounds):
        gram = x @ x.mT
        square = gram @ gram
        if number == 0:  # this bounds the largest singular value more tightly than the norm of x did
            stretch = square.norm(dim=(1, 2), keepdim=True).pow(-0.25).clamp(max=x.shape[1] ** 0.5)
            x = x * stretch
            gram = gram * stretch**2
            square = square * stretch**4
        x = torch.baddbmm(x, square.add_(gram, alpha=b / c), x, beta=a, alpha=c)
    return x


@tuned("muon")
def muon_step(
    momentum: Tensor,
    weights: Sequence[Tensor],
    rounds: Rounds,
    beta: float,
    kept: float | Tensor,
    step: float | Tensor,
    precision: torch.dtype,
    cautious: bool = False,
) -> None:
    """Updates weights of one shape, of which the share `kept` survives the decay.

    `momentum` [N, rows, columns] has each matrix of the weights in turn, in its wide form.
    """
    gradients = torch.cat([_wide(_gradient(weight)) for weight in weights])
    momentum.lerp_(gradients, 1 - beta)
    directions = orthogonalise(gradients.lerp_(momentum, beta).to(precision), rounds)
    descents = _shaped_like(weights, directions.to(momentum.dtype).mul_(step))
    if cautious:
        decay_cautiously(weights, descents, kept)
    elif isinstance(kept, Tensor) or kept != 1:
        torch._foreach_mul_(list(weights), kept)
    torch._foreach_sub_(list(weights), descents)


def decay_cautiously(weights: Sequence[Tensor], descents: Sequence[Tensor], kept: float | Tensor) -> None:
    """Decays only the entries that subtracting the descent does not take away from 0 (Chen et al. 2025)."""
    lost = torch._foreach_mul(list(weights), list(descents))
    torch._foreach_sign_(lost)
    torch._foreach_add_(lost, 1)
    torch._foreach_clamp_max_(lost, 1)  # 0 where an entry grows, and 1 elsewhere
    torch._foreach_mul_(lost, 1 - kept)
    torch._foreach_addcmul_(list(weights), list(weights), lost, value=-1)


def _gradient(weight: Tensor) -> Tensor:
    return torch.zeros_like(weight) if weight.grad is None else weight.grad


def _shaped_like(weights: Sequence[Tensor], wide: Tensor) -> list[Tensor]:
    """Each weight's own matrices of `wide`, in its own layout: a GPU then updates them all in one launch."""
    tall = wide.mT.contiguous() if any(map(_is_tall, weights)) else wide
    counts = [len(_wide(weight)) for weight in weights]
    shaped = []
    for weight, as_wide, as_tall in zip(weights, wide.split(counts), tall.split(counts), strict=True):
        matrices = as_tall if _is_tall(weight) else as_wide
        shaped.append(matrices.view_as(weight))
    return shaped


class Muon:
    """The Muon optimizer. Unlike torch's, it handles all matrices of a shape at once, in the hardware's precision."""

    def __init__(
        self,
        matrices: Iterable[Tensor],
        lr: float,
        momentum: float,
        weight_decay: float,
        precision: torch.dtype,
        rounds: Rounds,
        cautious: bool = False,
    ) -> None:
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[_wide(matrix).shape[-2:]].append(matrix)
        self.param_groups: list[dict[str, Any]] = [{"params": group, "lr": lr} for group in by_shape.values()]
        self.state: dict[Tensor, dict[str, Tensor]] = {}
        self._beta = momentum
        self._decay = weight_decay
        self._cautious = cautious and weight_decay > 0
        self._precision = precision
        self._rounds = rounds

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            weights = group["params"]
            rate = group["lr"]
            state = self.state.setdefault(weights[0], {})
            if not state:
                state["momentum"] = torch.cat([torch.zeros_like(_wide(weight)) for weight in weights]).contiguous()
            kept = 1 - rate * self._decay if self._decay else 1.0
            columns = state["momentum"].shape[2]
            step = ADAMW_UPDATE_RMS * columns**0.5 * rate
            muon_step(state["momentum"], weights, self._rounds, self._beta, kept, step, self._precision, self._cautious)


def _wide(matrix: Tensor) -> Tensor:
    """A view [N, rows, columns] with rows <= columns."""
    stacked = matrix.view(-1, *matrix.shape[-2:])
    return stacked.mT if _is_tall(matrix) else stacked


def _is_tall(matrix: Tensor) -> bool:
    return matrix.shape[-2] > matrix.shape[-1]
