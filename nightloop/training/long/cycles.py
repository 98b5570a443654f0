"""The cycles of a long training. Each is a whole schedule, and goes on from the weights of the one before.

One schedule over many passes of a small text can end worse than a shorter one. Cycles end at the same places whatever
the budget, so a longer training goes through the finished models of the shorter ones, and keeps the best.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nightloop.config.recipe import Recipe
from nightloop.training.job import TrialBudget

FIRST_PASSES = 8
"""The first cycle ends after so many passes over the text. Each later one doubles the passes so far."""
MOST_CYCLES = 12
PATIENCE = 2
"""A training ends once this many cycles in a row have brought no better model."""
SHORTEST_SHARE = 0.25
"""A cycle is not begun with less than this share of what the last one took."""


@dataclass(frozen=True, kw_only=True)
class Cycle:
    """One cycle as it is planned."""

    end: int | None
    """The tokens that the training has read when it ends, unless time runs out first."""
    recipe: Recipe


@dataclass(frozen=True, kw_only=True)
class CycleBudget(TrialBudget):
    """The part of a training's budget that one cycle has. `tokens` and `seconds` are where it ends."""

    first_token: int
    first_second: float

    def used(self, tokens: float, seconds: float) -> float:
        shares = []
        if self.tokens:
            shares.append((tokens - self.first_token) / max(self.tokens - self.first_token, 1))
        if self.seconds:
            shares.append((seconds - self.first_second) / (self.seconds - self.first_second))
        return max(shares)


def plan_cycles(first: Cycle, most_tokens: int | None, recipe_for: Callable[[int], Recipe]) -> list[Cycle]:
    """The first cycle and all that may follow it. `recipe_for` gives the recipe for a training of so many tokens."""
    cycles = [first]
    end = first.end
    while end and end != most_tokens and len(cycles) < MOST_CYCLES:
        end = min(2 * end, most_tokens or 2 * end)
        cycles.append(Cycle(end=end, recipe=recipe_for(end)))
    return cycles


def has_stalled(losses: Sequence[float]) -> bool:
    """Whether more passes have stopped helping, by the validation losses with which the cycles ended."""
    earlier = losses[:-PATIENCE]
    return bool(earlier) and min(losses[-PATIENCE:]) >= min(earlier)
