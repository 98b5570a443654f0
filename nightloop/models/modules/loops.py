"""How sublayers are chained. A loop's state has one entry per position, even where weights are shared."""

from torch import Tensor, nn

from nightloop.models.modules.parts import Context, State


class Sublayer(nn.Module):
    """A mechanism with its norm: `residual + F(N(x))`, or `N(residual + F(x))`."""

    def __init__(self, *, branch: nn.Module, norm: nn.Module | None, post_norm: bool) -> None:
        super().__init__()
        self.branch, self.norm, self.post_norm = branch, norm or nn.Identity(), post_norm

    def forward(
        self, x: Tensor, state: State, context: Context, residual: Tensor | None = None
    ) -> tuple[Tensor, State]:
        y, state = self.branch(x if self.post_norm else self.norm(x), state, context)
        if residual is not None:
            y = residual + y
        return self.norm(y) if self.post_norm else y, state


class LayerLoop(nn.Module):
    """The standard residual stream."""

    def __init__(self, *, sublayers: list[Sublayer]) -> None:
        super().__init__()
        self.sublayers = nn.ModuleList(sublayers)

    def forward(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        states = list(state or [None] * len(self.sublayers))
        for index, sublayer in enumerate(self.sublayers):
            x, states[index] = sublayer(x, states[index], context, residual=x)
        return x, states


class TimeLoop(nn.Module):
    """Stacked cells. None reads a later cell, so each can run over all of time before the next."""

    def __init__(self, *, sublayers: list[Sublayer]) -> None:
        super().__init__()
        self.sublayers = nn.ModuleList(sublayers)

    def forward(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        states = list(state or [None] * len(self.sublayers))
        for index, sublayer in enumerate(self.sublayers):
            x, states[index] = sublayer(x, states[index], context)
        return x, states
