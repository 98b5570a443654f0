"""Muon for the hidden matrices, AdamW for everything else.

Neither derives from torch's Optimizer, whose first use loads the compiler: a fifth of the time to a first step.
"""

from collections import defaultdict
from collections.abc import Container, Sequence
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn

from nightloop.config.recipe import Recipe
from nightloop.kernels.native import tuned
from nightloop.models.modules.parts import StackedLinear
from nightloop.training.muon import QUICK, THOROUGH, Muon, decay_cautiously
from nightloop.training.tables import table_decay_shares

SMALL_BATCH = 4
"""Up to here Muon's rounds are much of a step, and more of them buy less than they cost."""
BETA2 = 0.99
Multiples = tuple[float, float]
"""A weight's multiples of the recipe's `embedding_lr` and of its `weight_decay`."""


class Optimizer(Protocol):
    """The part of torch's Optimizer that the learner and the checkpoints use."""

    param_groups: list[dict[str, Any]]
    state: dict[Tensor, dict[str, Tensor]]

    def step(self) -> None: ...


@tuned("optimizer")
def clip_gradients(first: Tensor, weights: Sequence[Tensor], limit: float) -> None:
    """Scale the weights' gradients down to a joint norm of at most `limit`. The `first` weight chooses the kernel."""
    nn.utils.clip_grad_norm_(weights, limit)


class AdamW:
    """AdamW on torch's fused kernel. Each group has its `params`, `lr` and `weight_decay`, and may be `cautious`."""

    def __init__(self, groups: list[dict[str, Any]], beta1: float, beta2: float) -> None:
        self.param_groups = groups
        self.state: dict[Tensor, dict[str, Tensor]] = {}
        self._settings: dict[str, Any] = {
            "beta1": beta1,
            "beta2": beta2,
            "eps": 1e-8,
            "amsgrad": False,
            "maximize": False,
        }

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            by_dtype = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_dtype[weight.dtype].append(weight)
            for weights in by_dtype.values():
                self._update(weights, group)

    def _update(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        states = [self._state_of(weight) for weight in weights]
        steps = [state["step"] for state in states]
        means = [state["exp_avg"] for state in states]
        decay = group["weight_decay"]
        cautious = group.get("cautious", False)
        torch._foreach_add_(steps, 1)
        torch._fused_adamw_(
            weights,
            grads=[cast(Tensor, weight.grad) for weight in weights],
            exp_avgs=means,
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=steps,
            lr=group["lr"],
            weight_decay=0.0 if cautious else decay,
            **self._settings,
        )
        if cautious and decay:
            decay_cautiously(weights, means, kept=1 - group["lr"] * decay)

    def _state_of(self, weight: Tensor) -> dict[str, Tensor]:
        state = self.state.setdefault(weight, {})
        if not state:
            state["exp_avg"] = torch.zeros_like(weight)
            state["exp_avg_sq"] = torch.zeros_like(weight)
            state["step"] = weight.new_zeros((), dtype=torch.float32)
        return state


def _hidden_matrices(model: nn.Module, tables: Container[int]) -> dict[int, Tensor]:
    """The trained matrices of the linear maps, by their ids, without the tables."""
    matrices: dict[int, Tensor] = {}
    for module in filter(_is_linear_map, model.modules()):
        for weight in module.parameters(recurse=False):
            if weight.ndim > 1 and weight.requires_grad and id(weight) not in tables:
                matrices[id(weight)] = weight
    return matrices


def _is_linear_map(module: nn.Module) -> bool:
    is_torchs = isinstance(module, nn.Linear | nn.RNNBase | nn.RNNCellBase | nn.MultiheadAttention)
    return is_torchs or type(module).__name__ == StackedLinear.__name__  # by name, as an export has its own class


def _stated_multiples(model: nn.Module) -> dict[int, Multiples]:
    """What the modules' `rates` ask for some of their vectors, by the vectors' ids."""
    stated = {}
    for module in model.modules():
        rates = getattr(type(module), "rates", None)
        if isinstance(rates, dict):
            for name, multiples in rates.items():
                stated[id(getattr(module, name))] = multiples
    return stated


def make_optimizers(
    model: nn.Module,
    recipe: Recipe,
    precision: torch.dtype,
    vocab_size: int,
    beta2: float = BETA2,
    decay_all: bool = False,
) -> list[Optimizer]:
    """The optimizers that between them update every trained weight once.

    Hidden matrices take `lr` and `weight_decay`. Tables, the head and vectors take `embedding_lr`, and that decay only
    with `decay_all`. A `table_decay` is for the tables and the head alone.
    """
    tables = table_decay_shares(model, vocab_size)
    hidden = _hidden_matrices(model, tables)
    stated = _stated_multiples(model)
    usual = (1.0, 1.0) if decay_all else (1.0, 0.0)
    others: dict[Multiples, list[Tensor]] = {usual: []}
    decayed_tables = []
    for weight in model.parameters():
        if id(weight) in hidden or not weight.requires_grad:
            continue
        if recipe.table_decay and id(weight) in tables:
            decayed_tables.append(weight)
        else:
            others.setdefault(stated.get(id(weight), usual), []).append(weight)
    groups = [
        {"params": weights, "lr": rate * recipe.embedding_lr, "weight_decay": decay * recipe.weight_decay}
        for (rate, decay), weights in others.items()
    ]
    groups += [
        {"params": [table], "lr": recipe.embedding_lr, "weight_decay": tables[id(table)] * recipe.table_decay}
        for table in decayed_tables
    ]

    matrices = list(hidden.values())
    cautious = recipe.decay == "cautious"
    optimizers: list[Optimizer] = []
    if recipe.optimizer == "muon" and matrices:
        rounds = QUICK if recipe.batch <= SMALL_BATCH else THOROUGH
        optimizers.append(Muon(matrices, recipe.lr, recipe.momentum, recipe.weight_decay, precision, rounds, cautious))
    else:
        groups.append({"params": matrices, "lr": recipe.lr, "weight_decay": recipe.weight_decay, "cautious": cautious})
    return [*optimizers, AdamW(groups, recipe.momentum, beta2)]
