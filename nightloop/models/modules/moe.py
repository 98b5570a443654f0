"""A mixture of MLP experts."""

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
"""With up to this many idle experts for each chosen one, a GPU runs all. That beats waiting for it to count tokens."""
ROW_MULTIPLE = 64
"""The CPU's bf16 library compiles a kernel for every new shape, so an expert's rows are padded to keep shapes few."""


def hashed_experts(vocab_size: int, experts: int, count: int) -> Tensor:
    """Assign distinct experts to each token id, [vocab_size, count]: evenly spread, and the same in every model."""
    generator = torch.Generator().manual_seed(0)
    first = torch.randperm(vocab_size, generator=generator)
    offsets = torch.randperm(experts, generator=generator)[:count]
    return (first[:, None] + offsets) % experts


@tuned("experts")
def grouped_linear(x: Tensor, weight: Tensor, counts: list[int]) -> Tensor:
    """Send the first counts[0] rows of x through the linear map weight[0], the next through weight[1], and so on."""
    outputs = []
    for rows, matrix in zip(x.split(counts), weight.unbind(), strict=True):
        if len(rows):
            padded = F.pad(rows, (0, 0, 0, -len(rows) % ROW_MULTIPLE))
            outputs.append((padded @ matrix.T)[: len(rows)])
    return torch.cat(outputs)


@tuned("experts")
def picked_linear(x: Tensor, weight: Tensor, picked: Tensor) -> Tensor:
    """Send row i of x through the linear map weight[picked[i]]. This copies those maps, so it suits few rows."""
    return (x[:, None] @ weight[picked].mT)[:, 0]


def expert_loads(chosen: Tensor, experts: int) -> Tensor:
    """Count the tokens of each expert. Each row of `chosen` holds one token's experts, which are distinct."""
    return chosen.new_zeros(len(chosen), experts).scatter_(1, chosen, 1).sum(0)


def expert_scores(logits: Tensor, scoring: str) -> Tensor:
    if scoring == "sqrt_softplus":
        return F.softplus(logits).clamp(min=1e-20).sqrt()  # the root's slope at 0 is infinite
    if scoring == "softmax":
        return logits.softmax(1)
    return logits.sigmoid()


@tuned("router")
def route(
    logits: Tensor, bias: Tensor, assigned: Tensor | None, count: int, scoring: str, scale: float, with_imbalance: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Give each token's `count` experts, their weights, which sum to `scale`, and the imbalance if it is asked for.

    Unless they are `assigned`, the experts are those of the best score plus `bias`. The imbalance is the dot product of
    the experts' shares of the tokens with their mean shares of the scores.
    """
    scores = expert_scores(logits, scoring)  # [N, experts]
    chosen = (scores + bias).topk(count).indices if assigned is None else assigned  # [N, count]
    weights = scores.gather(1, chosen)
    weights = scale * weights / (weights.sum(1, keepdim=True) + 1e-20)
    if not with_imbalance:
        return chosen, weights, None
    mean_scores = (scores / scores.sum(1, keepdim=True)).mean(0)
    return chosen, weights, (expert_loads(chosen, logits.shape[1]) * mean_scores).sum() / len(logits)


def expert_mlp(
    x: Tensor,
    project: Callable[[Tensor, Tensor], Tensor],
    up: Tensor,
    gate: Tensor | None,
    down: Tensor,
    act: nn.Module,
    clamp: float,
) -> Tensor:
    """Compute the experts' MLP, where `project(x, weight)` applies one stack of linear maps."""
    opening = None if gate is None else project(x, gate)
    return project(mlp_hidden(project(x, up), opening, act, clamp), down)


@tuned("experts")
def routed_experts(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    up: Tensor,
    gate: Tensor | None,
    down: Tensor,
    act: nn.Module,
    clamp: float,
) -> Tensor:
    """Send each token of x [N, d] through its `chosen` experts [N, k], and sum their outputs by `weights` [N, k]."""
    counts = expert_loads(chosen, len(up)).tolist()
    by_expert = chosen.flatten().argsort(stable=True)
    sorted_x = x.index_select(0, by_expert // chosen.shape[1])

    def project(rows: Tensor, weight: Tensor) -> Tensor:
        return grouped_linear(rows, weight, counts)

    outputs = expert_mlp(sorted_x, project, up, gate, down, act, clamp)
    return blend(outputs.index_select(0, by_expert.argsort()).unflatten(0, chosen.shape), weights)


class Moe(nn.Module):
    """A mixture of experts. Each token goes to its own best experts, whatever the other tokens do.

    `top_k` is [active, shared]: a token uses all the shared experts, and is routed to `active - shared` of the rest.
    """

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
        self.n_routed = n_experts - shared
        self.n_chosen = active - shared
        self.act = activation(act)
        self.clamp = clamp
        self.scoring = router
        self.scale = scale
        self.balance = "none" if hashed else balance
        self.router = linear(d_model, self.n_routed)
        self.up = StackedLinear(self.n_routed, d_model, hidden_dim)
        self.gate = StackedLinear(self.n_routed, d_model, hidden_dim) if gated else None
        self.down = StackedLinear(self.n_routed, hidden_dim, d_model, gain=0)
        self.shared = None
        if shared:
            width = shared * hidden_dim
            self.shared = Mlp(d_model=d_model, act=act, hidden_dim=width, gated=gated, bias=False, clamp=clamp)
        self.register_buffer("choice_bias", torch.zeros(self.n_routed))
        self.register_buffer("load", torch.zeros(self.n_routed), persistent=False)
        assigned = hashed_experts(vocab_size, self.n_routed, self.n_chosen) if hashed else None
        self.register_buffer("assigned", assigned)

    def forward(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        tokens = x.flatten(0, 1)  # [B * T, d]
        with without_autocast(tokens):
            logits = self.router(exact(tokens))  # [B * T, n_routed]
        assigned = None if self.assigned is None else self.assigned[context.ids[:, -x.shape[1] :].flatten()]
        has_loss = context.auxiliary is not None and self.balance == "loss"
        rule = (self.n_chosen, self.scoring, self.scale)
        chosen, weights, imbalance = route(logits, self.choice_bias, assigned, *rule, with_imbalance=has_loss)

        if context.auxiliary is not None and self.balance == "bias" and x.requires_grad:
            self.load += expert_loads(chosen, self.n_routed)
        if context.auxiliary is not None and imbalance is not None:
            context.auxiliary.append(BALANCE_LOSS_WEIGHT * self.n_routed * imbalance)

        few_are_idle = self.n_routed <= (1 + MOST_IDLE_EXPERTS) * self.n_chosen
        if len(tokens) == 1:
            y = blend(self._run_one_token(tokens, chosen), weights)
        elif few_are_idle and not x.is_cpu:
            y = blend(self._run_all_experts(tokens, chosen), weights)
        else:
            y = routed_experts(tokens, chosen, weights, *self._experts())
        y = y.view_as(x)
        if self.shared:
            shared_output, _ = self.shared(x, None, context)
            y = y + shared_output
        return y, None

    def after_step(self) -> None:
        """Move the bias towards an even load. Inside a forward pass that would leak the future."""
        self.choice_bias += BALANCE_BIAS_STEP * (self.load.mean() - self.load).sign()
        self.load.zero_()

    def _run_one_token(self, token: Tensor, chosen: Tensor) -> Tensor:
        """Run a single token's experts, which takes no sorting and no counts. The result is [1, n_chosen, d]."""
        copies = token.expand(self.n_chosen, -1)
        return expert_mlp(copies, lambda x, weight: picked_linear(x, weight, chosen[0]), *self._experts())[None]

    def _run_all_experts(self, tokens: Tensor, chosen: Tensor) -> Tensor:
        """Run every expert on every token, and keep the outputs of the chosen ones, [B * T, n_chosen, d]."""
        outputs = expert_mlp(tokens, lambda x, weight: x @ weight.mT, *self._experts())  # [n_routed, B * T, d]
        return outputs.transpose(0, 1).gather(1, chosen[..., None].expand(-1, -1, tokens.shape[1]))

    def _experts(self) -> tuple[Tensor, Tensor | None, Tensor, nn.Module, float]:
        """Give what defines the experts, as the last arguments of `expert_mlp` and `routed_experts`."""
        gate = self.gate.weight if self.gate else None
        return self.up.weight, gate, self.down.weight, self.act, self.clamp
