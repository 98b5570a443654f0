from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nightloop.kernels.native import tuned
from nightloop.models.modules.mlp import Mlp, mlp_hidden
from nightloop.models.modules.parts import (
    Context,
    StackedLinear,
    State,
    activation,
    blend,
    exact,
    linear,
    without_autocast,
)

BALANCE_LOSS_WEIGHT = 0.01
BALANCE_BIAS_STEP = 0.001
MOST_IDLE_EXPERTS = 8
"""For each chosen one. Up to here a GPU runs them all, which beats stopping to ask it how many tokens each has."""


def hashed_experts(vocab_size: int, experts: int, count: int) -> Tensor:
    """`count` distinct experts for each token id, evenly spread, and the same in every model."""
    generator = torch.Generator().manual_seed(0)
    first = torch.randperm(vocab_size, generator=generator)
    return (first[:, None] + torch.randperm(experts, generator=generator)[:count]) % experts


@tuned("experts")
def grouped_linear(x: Tensor, weight: Tensor, counts: list[int]) -> Tensor:
    """The first counts[0] rows of x through weight[0], and so on."""
    groups = [(rows, matrix) for rows, matrix in zip(x.split(counts), weight.unbind(), strict=True) if len(rows)]
    # The CPU's bf16 library compiles a kernel for every new shape, so keep the shapes few.
    return torch.cat([(F.pad(rows, (0, 0, 0, -len(rows) % 64)) @ matrix.T)[: len(rows)] for rows, matrix in groups])


class Moe(nn.Module):
    """Each token goes to its own best experts, whatever the other tokens do."""

    pointwise = True
    choice_bias: Tensor
    load: Tensor
    assigned: Tensor | None

    def __init__(
        self,
        *,
        d_model: int,
        act: str,
        vocab_size: int,
        n_experts: int,
        top_k: list[int],
        hidden_dim: int,
        gated: bool,
        clamp: float,
        router: str,
        scale: float,
        hashed: bool,
        balance: str,
    ) -> None:
        super().__init__()
        active, shared = top_k
        self.routed, self.count = n_experts - shared, active - shared
        self.act, self.clamp, self.score, self.scale = activation(act), clamp, router, scale
        self.balance = "none" if hashed else balance
        self.router = linear(d_model, self.routed)
        self.up = StackedLinear(self.routed, d_model, hidden_dim)
        self.gate = StackedLinear(self.routed, d_model, hidden_dim) if gated else None
        self.down = StackedLinear(self.routed, hidden_dim, d_model, gain=0)
        self.shared = (
            Mlp(d_model=d_model, act=act, hidden_dim=shared * hidden_dim, gated=gated, bias=False, clamp=clamp)
            if shared
            else None
        )
        self.register_buffer("choice_bias", torch.zeros(self.routed))
        self.register_buffer("load", torch.zeros(self.routed), persistent=False)
        self.register_buffer("assigned", hashed_experts(vocab_size, self.routed, self.count) if hashed else None)

    def forward(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        tokens = x.flatten(0, 1)
        scores = self._scores(tokens)
        if self.assigned is None:
            chosen = (scores + self.choice_bias).topk(self.count).indices
        else:
            chosen = self.assigned[context.ids[:, -x.shape[1] :].flatten()]
        weights = scores.gather(1, chosen)
        weights = self.scale * weights / (weights.sum(1, keepdim=True) + 1e-20)
        load = torch.zeros_like(scores, dtype=torch.long).scatter_(1, chosen, 1).sum(0)
        if context.auxiliary is not None and self.balance == "bias" and x.requires_grad:
            self.load += load
        if context.auxiliary is not None and self.balance == "loss":
            mean_scores = (scores / scores.sum(1, keepdim=True)).mean(0)
            context.auxiliary.append(BALANCE_LOSS_WEIGHT * self.routed * (load * mean_scores).sum() / len(tokens))

        everyone = not x.is_cpu and self.routed <= (1 + MOST_IDLE_EXPERTS) * self.count
        outputs = self._of_everyone(tokens, chosen) if everyone else self._of_the_chosen(tokens, chosen, load.tolist())
        y = blend(outputs, weights).view_as(x)
        return y + self.shared(x, None, context)[0] if self.shared else y, None

    def after_step(self) -> None:
        """The bias moves only between optimiser steps: inside a forward pass it would leak the future."""
        self.choice_bias += BALANCE_BIAS_STEP * (self.load.mean() - self.load).sign()
        self.load.zero_()

    def _scores(self, tokens: Tensor) -> Tensor:
        with without_autocast(tokens):
            logits = self.router(exact(tokens))
        if self.score == "sqrt_softplus":
            return F.softplus(logits).clamp(min=1e-20).sqrt()  # the root's slope at 0 is infinite
        return logits.softmax(1) if self.score == "softmax" else logits.sigmoid()

    def _of_the_chosen(self, tokens: Tensor, chosen: Tensor, counts: list[int]) -> Tensor:
        by_expert = chosen.flatten().argsort(stable=True)
        x = tokens.index_select(0, by_expert // self.count)
        outputs = self._experts(x, lambda x, weight: grouped_linear(x, weight, counts))
        return outputs.index_select(0, by_expert.argsort()).unflatten(0, (-1, self.count))

    def _of_everyone(self, tokens: Tensor, chosen: Tensor) -> Tensor:
        outputs = self._experts(tokens, lambda x, weight: x @ weight.mT).transpose(0, 1)
        return outputs.gather(1, chosen[..., None].expand(-1, -1, tokens.shape[1]))

    def _experts(self, x: Tensor, through: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        gate = through(x, self.gate.weight) if self.gate else None
        return through(mlp_hidden(through(x, self.up.weight), gate, self.act, self.clamp), self.down.weight)
