"""MT-LNN's attention, and what its workspace and its coherence share with it."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nightloop.models.modules.attention import attend_with
from nightloop.models.modules.parts import Context, State, exact, linear
from nightloop.models.modules.rope import rotate_halves

Rates = dict[str, tuple[float, float]]


def small_linear(inputs: int, outputs: int, bias: bool = False, std: float = 0.02) -> nn.Linear:
    return linear(inputs, outputs, bias, gain=std * inputs**0.5)


def split_heads(x: Tensor, width: int) -> Tensor:
    return x.unflatten(-1, (-1, width)).transpose(1, 2)


def extended(state: State, window: int, *new: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Caches [..., T, c] with their new entries, and what a later query can still see of them."""
    whole = [torch.cat(pair, dim=-2) for pair in zip(state, new, strict=True)] if state else list(new)
    return whole, [cache[..., -window:, :] for cache in whole]


def join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


class MicrotubuleAttention(nn.Module):
    """The state is the keys and values, and with a low rank the keys of the polarity."""

    rates: ClassVar[Rates] = {"gtp_gamma": (0.33, 0), "polarity_direction": (1.67, 0)}
    """For the optimiser: these parameters' multiples of the rate and of the weight decay."""

    def __init__(
        self,
        *,
        d_model: int,
        n_heads: int,
        n_kv_heads: int,
        window: int,
        gamma: float,
        span: int,
        polarity: str,
        polarity_rank: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.width, self.window, self.span, self.dropout = d_model // n_heads, window, span, dropout
        self.q, self.out = small_linear(d_model, d_model), small_linear(d_model, d_model)
        self.k, self.v = (small_linear(d_model, n_kv_heads * self.width) for _ in range(2))
        self.polarity_direction = nn.Parameter(torch.empty(n_heads).uniform_(-0.05, 0.05))
        gammas = gamma * 2 ** torch.linspace(3, -3, n_heads) if n_heads > 1 else torch.tensor([gamma])
        self.gtp_gamma = nn.Parameter(gammas + (-gammas).expm1().neg().log())
        self.low_rank = polarity == "low_rank"
        if self.low_rank:
            self.polarity_q, self.polarity_k = (small_linear(d_model, polarity_rank) for _ in range(2))
            self.polarity_gate = nn.Parameter(torch.full((n_heads,), -3.0))

    def forward(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        q, k, v = (split_heads(part(x), self.width) for part in (self.q, self.k, self.v))
        q, k = (rotate_halves(own, context.start, self.width, 1e4) for own in (q, k))
        (k, v, *polar), state = extended(state, self.window, k, v, *([self.polarity_k(x)] if self.low_rank else []))
        slopes = self.polarity_direction.clamp(-1, 1) / self.span + F.softplus(self.gtp_gamma)
        asking = self.polarity_q(x) if self.low_rank else x

        def by_content(queries: slice, keys: slice) -> Tensor:
            content = exact(asking[:, queries] @ polar[0][:, keys].mT).sigmoid()[:, None]
            return self.polarity_gate.sigmoid()[:, None, None] * content

        bonus, dropout = by_content if self.low_rank else None, self.dropout * self.training
        return self.out(
            join_heads(attend_with(q, k, v, self.window, slopes=slopes, bonus=bonus, dropout=dropout))
        ), state
