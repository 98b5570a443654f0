"""Sublayers, and the loops that run them in turn."""

from collections.abc import Callable
from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor, nn

from nightloop.models.modules.parts import Context, State

RunSublayer = Callable[..., Tensor]
"""`run(index, x, residual=None)` gives the output of a loop's sublayer for x, plus the residual."""


class Sublayer(nn.Module):
    """A mechanism, the branch, with its norm: `residual + branch(norm(x))`, or `norm(residual + branch(x))`.

    A mechanism that never reads another token says so by the attribute `pointwise`.
    """

    def __init__(
        self, *, branch: nn.Module, norm: nn.Module | None, post_norm: bool = False, dropout: float = 0
    ) -> None:
        super().__init__()
        self.branch = branch
        self.norm = norm or nn.Identity()
        self.post_norm = post_norm
        self.dropout = dropout

    def forward(
        self, x: Tensor, state: State, context: Context, residual: Tensor | None = None
    ) -> tuple[Tensor, State]:
        if hasattr(self.branch, "pointwise"):
            x = x[:, -context.wanted :]
        if context.offset is not None:
            x = x + context.offset
        if not self.post_norm:
            x = self.norm(x)
        y, state = self.branch(x, state, context)
        if self.dropout and self.training:
            y = F.dropout(y, self.dropout)
        if residual is not None:
            if y.shape[1] < residual.shape[1]:  # y has only the wanted positions
                residual = residual[:, -y.shape[1] :]
            y = residual + y
        if self.post_norm:
            y = self.norm(y)
        return y, state


def last_mixer(sublayers: list[Sublayer]) -> int:
    """Give the index of the last sublayer that reads other tokens, or 0 if none does."""
    mixers = [index for index, sublayer in enumerate(sublayers) if not hasattr(sublayer.branch, "pointwise")]
    return max(mixers, default=0)


class Loop(nn.Module):
    """Runs sublayers in turn. A subclass's `join` says what each one reads, and what becomes of its output.

    The state has an entry for each place in the list, even where one sublayer stands in several places.
    """

    def __init__(self, sublayers: list[Sublayer]) -> None:
        super().__init__()
        self.sublayers = nn.ModuleList(sublayers)
        self.last_mixer = len(sublayers)
        """From this sublayer on, positions that nothing will read can be left out."""

    def forward(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        states = list(state or [None] * len(self.sublayers))

        def run(index: int, x: Tensor, residual: Tensor | None = None) -> Tensor:
            wanted = context.wanted if index >= self.last_mixer else 0
            y, states[index] = self.sublayers[index](x, states[index], replace(context, wanted=wanted), residual)
            return y

        return self.join(x, run), states

    def join(self, x: Tensor, run: RunSublayer) -> Tensor:
        raise NotImplementedError


class Chain(Loop):
    """The standard loop, in which each sublayer reads the residual stream and adds to it.

    A time_loop's cells have no residual, so each can run over all of time before the next one starts.
    """

    def __init__(self, *, sublayers: list[Sublayer], residual: bool = True) -> None:
        super().__init__(sublayers)
        self.residual = residual
        self.last_mixer = last_mixer(sublayers)

    def join(self, x: Tensor, run: RunSublayer) -> Tensor:
        for index in range(len(self.sublayers)):
            residual = x if self.residual else None
            x = run(index, x, residual)
        return x
