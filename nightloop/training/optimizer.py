"""Muon for the hidden matrices, AdamW for everything else."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from nightloop.models.modules.parts import StackedLinear
from nightloop.runs.recipe import Recipe


def orthogonalise(matrices: Tensor, steps: int = 5) -> Tensor:
    """Push the singular values of each wide matrix [N, rows, columns] towards 1 (Newton-Schulz)."""
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    """Steps along the orthogonalised Nesterov momentum (Jordan et al. 2024), scaled to AdamW's step size.

    Unlike torch's, it handles all matrices of a shape in one product, and in the hardware's own precision.
    """

    def __init__(
        self, matrices: Iterable[Tensor], lr: float, momentum: float, weight_decay: float, precision: torch.dtype
    ) -> None:
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[_wide(matrix).shape[-2:]].append(matrix)
        groups = [{"params": group} for group in by_shape.values()]
        super().__init__(groups, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        self._precision = precision

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [_wide(matrix) for matrix in group["params"]]
            gradients = torch.cat([_wide(torch.zeros_like(m) if m.grad is None else m.grad) for m in group["params"]])
            state = self.state[group["params"][0]]
            if not state:
                state["momentum"] = torch.zeros_like(gradients)
            state["momentum"].lerp_(gradients, 1 - group["momentum"])
            directions = orthogonalise(gradients.lerp_(state["momentum"], group["momentum"]).to(self._precision))
            step_size = 0.2 * gradients.shape[2] ** 0.5 * group["lr"]
            for weight, direction in zip(weights, directions.split([len(w) for w in weights]), strict=True):
                if group["weight_decay"]:
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(direction, alpha=step_size)


def _wide(matrix: Tensor) -> Tensor:
    """A view [N, rows, columns] with rows <= columns."""
    stacked = matrix.view(-1, *matrix.shape[-2:])
    return stacked.mT if stacked.shape[1] > stacked.shape[2] else stacked


def _hidden_matrices(model: nn.Module, vocab_size: int) -> dict[int, Tensor]:
    """By their ids. The head is the last map to the vocabulary. An export has a StackedLinear of its own."""
    modules = list(model.modules())
    heads = [module for module in modules if isinstance(module, nn.Linear) and module.out_features == vocab_size]
    tables = [module for module in modules if isinstance(module, nn.Embedding)]
    apart = {id(module.weight) for module in (*heads[-1:], *tables)}
    return {
        id(weight): weight
        for module in modules
        if isinstance(module, nn.Linear | nn.RNNBase | nn.RNNCellBase | nn.MultiheadAttention)
        or type(module).__name__ == StackedLinear.__name__
        for weight in module.parameters(recurse=False)
        if weight.ndim > 1 and weight.requires_grad and id(weight) not in apart
    }


def make_optimizers(
    model: nn.Module,
    recipe: Recipe,
    precision: torch.dtype,
    vocab_size: int,
    beta2: float = 0.99,
    decay_all: bool = False,
) -> list[torch.optim.Optimizer]:
    """Tables, the head and vectors take `embedding_lr` and no decay; hidden matrices take `lr`.

    A module's `rates` give some of its vectors their own multiples of that rate and of the weight decay.
    """
    hidden, usual = _hidden_matrices(model, vocab_size), (1.0, float(decay_all))
    stated = {
        id(getattr(module, name)): multiples
        for module in model.modules()
        if isinstance(rates := getattr(type(module), "rates", None), dict)
        for name, multiples in rates.items()
    }
    others: dict[tuple[float, float], list[Tensor]] = {usual: []}
    for weight in model.parameters():
        if id(weight) not in hidden and weight.requires_grad:
            others.setdefault(stated.get(id(weight), usual), []).append(weight)
    matrices = list(hidden.values())
    groups = [
        {"params": weights, "lr": rate * recipe.embedding_lr, "weight_decay": decay * recipe.weight_decay}
        for (rate, decay), weights in others.items()
    ]
    optimizers: list[torch.optim.Optimizer] = []
    if recipe.optimizer == "muon" and matrices:
        optimizers.append(Muon(matrices, recipe.lr, recipe.momentum, recipe.weight_decay, precision))
    else:
        groups.append({"params": matrices, "lr": recipe.lr, "weight_decay": recipe.weight_decay})
    return [*optimizers, torch.optim.AdamW(groups, betas=(recipe.momentum, beta2), fused=True)]
