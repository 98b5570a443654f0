"""The defaults of an `lm` search: the Q protocol's on each device, and those that are fitted to a search."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from nightloop.config.budget import Budget
from nightloop.config.fitting import fitted_batch, regularised, space_around
from nightloop.config.recipe import Params, Recipe
from nightloop.config.space import DEFAULT_RECIPE, DEFAULT_SPACE, Choices, Range, Space

Sizes = Mapping[str, tuple[int, ...]]
"""By field, the values that the walk may give it beyond those of its own domain."""
STRONG_STARTS = "strong"
_QUICK_LEARNING: Params = {"positions": "all", "order": "shuffled", "growth": 0.5, "first_window": 64}


@dataclass(frozen=True, kw_only=True)
class Defaults:
    """What stands in for `task.data`, `task.start`, the recipe and `space` where loop.yaml leaves them out."""

    device: str
    """The name under which the ledger records the choice."""
    data: str
    start: tuple[str, ...]
    recipe: Params
    space: Space
    larger_sizes: Sizes
    tuned: Recipe
    """What a fitted recipe has, whatever the budget and the text."""
    most_step_tokens: int
    tokens_per_second: float
    """Roughly what one worker trains on. It is not measured, so that a loop.yaml gives the same search anywhere."""
    is_fitted: bool = False
    """If not, these are the Q protocol's."""
    training_tokens: float = math.inf
    """The length of the text that they were fitted to."""

    def tokens_in(self, budget: Budget, rung: float | None = None) -> float:
        """How many tokens a trial is expected to read: a short one, or one on that rung."""
        rung = rung or budget.short_rung or 0
        return self.tokens_per_second * rung if budget.is_timed else rung

    def starting_from(self, recipe: Params, training_tokens: float) -> "Defaults":
        """This device's defaults around a recipe that was fitted to a text of that length."""
        start = tuple(STRONG_STARTS if group == "q" else group for group in self.start)
        return replace(
            self,
            start=start,
            recipe=recipe,
            space=space_around(recipe),
            is_fitted=True,
            training_tokens=training_tokens,
        )

    def fitted(self, budget: Budget, context: int, training_tokens: float) -> "Defaults":
        """This device's defaults for trials of that budget, on a training text of that length."""
        tokens = self.tokens_in(budget)
        batch = fitted_batch(tokens, context, self.most_step_tokens)
        recipe = regularised(
            self.tuned.model_copy(update={"batch": batch}),
            passes=tokens / training_tokens,
            steps_per_pass=training_tokens / (batch * context),
        )
        return self.starting_from(recipe.params, training_tokens)


# As they stand, these two are the Q protocol's.
FOR_CPU = Defaults(
    device="cpu",
    data="builtin",
    start=("q",),
    recipe=DEFAULT_RECIPE,
    space=DEFAULT_SPACE,
    larger_sizes={},
    tuned=Recipe(lr=0.012, momentum=0.85, weight_decay=0.05, **_QUICK_LEARNING),
    most_step_tokens=2**13,
    tokens_per_second=60_000,
)
FOR_GPU = Defaults(
    device="gpu",
    data="builtin-large",
    start=("gpu", "q"),
    recipe={**DEFAULT_RECIPE, "train.batch": 32, "train.lr": 8e-3, "train.momentum": 0.9, "train.weight_decay": 0.05},
    space={
        "train.lr": Range(1e-3, 2.5e-2, log=True),
        "train.embedding_lr": Range(4e-3, 6e-2, log=True),
        "train.batch": Choices((16, 32, 64, 128, 256)),
        "train.momentum": Range(0.7, 0.97),
        "train.weight_decay": Range(5e-3, 0.3, log=True),
    },
    larger_sizes={
        "root.d_model": (384, 512, 768),
        "layer_loop.iteration": (12,),
        "mlp.hidden_dim": (1024, 1536, 2048),
        "moe.hidden_dim": (384, 512),
    },
    tuned=Recipe(lr=0.008, momentum=0.9, weight_decay=0.05, **_QUICK_LEARNING),
    most_step_tokens=2**16,
    tokens_per_second=3_000_000,
)
BY_DEVICE = {defaults.device: defaults for defaults in (FOR_CPU, FOR_GPU)}
