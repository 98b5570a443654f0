"""How sublayers are chained. A loop's state has one entry per position, even where weights are shared."""

from collections.abc import Callable
from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor, nn

from nightloop.models.modules.parts import Context, State

Run = Callable[..., Tensor]


class Sublayer(nn.Module):
    """A mechanism with its norm: `residual + F(N(x))`, or `N(residual + F(x))`.

    A mechanism that never reads another token says so by the attribute `pointwise`.
    """

    def __init__(
        self, *, branch: nn.Module, norm: nn.Module | None, post_norm: bool = False, dropout: float = 0
    ) -> None:
        super().__init__()
        self.branch, self.norm, self.post_norm = branch, norm or nn.Identity(), post_norm
        self.dropout = dropout

    def forward(
        self, x: Tensor, state: State, context: Context, residual: Tensor | None = None
    ) -> tuple[Tensor, State]:
        x = x[:, -context.wanted :] if hasattr(self.branch, "pointwise") else x
        x = x if context.offset is None else x + context.offset
        y, state = self.branch(x if self.post_norm else self.norm(x), state, context)
        y = F.dropout(y, self.dropout) if self.dropout and self.training else y
        if residual is not None:
            y = residual[:, -y.shape[1] :] + y
        return self.norm(y) if self.post_norm else y, state


class Loop(nn.Module):
    """Runs its sublayers. A subclass's `join` says what each reads, and what becomes of its output."""

    def __init__(self, sublayers: list[Sublayer]) -> None:
        super().__init__()
        self.sublayers = nn.ModuleList(sublayers)
        self.last_mixer = len(sublayers)
        """From this sublayer on, positions that nothing will read can be left out."""

    def forward(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        states = list(state or [None] * len(self.sublayers))

        def run(index: int, x: Tensor, residual: Tensor | None = None) -> Tensor:
            own = replace(context, wanted=context.wanted if index >= self.last_mixer else 0)
            y, states[index] = self.sublayers[index](x, states[index], own, residual)
            return y

        return self.join(x, run), states

    def join(self, x: Tensor, run: Run) -> Tensor:
        raise NotImplementedError


class Chain(Loop):
    """One sublayer after another. A time_loop's cells have no residual, and each can run over all of time in turn."""

    def __init__(self, *, sublayers: list[Sublayer], residual: bool = True) -> None:
        super().__init__(sublayers)
        self.residual = residual
        mixers = [index for index, one in enumerate(sublayers) if not hasattr(one.branch, "pointwise")]
        self.last_mixer = max(mixers, default=0)

    def join(self, x: Tensor, run: Run) -> Tensor:
        for index in range(len(self.sublayers)):
            x = run(index, x, x if self.residual else None)
        return x
