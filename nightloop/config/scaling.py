"""The rule that carries a recipe from the budget that it was found at to another. docs/models.md measures it."""

import math

from nightloop.config.fitting import FEWEST_STEPS_PER_PASS, regularised
from nightloop.config.recipe import Recipe

RATE_EXPONENT = 0.25
"""The rates go with this power of the batch. A larger batch alone would call for 0.5, but more steps for less."""
MOST_DROPOUT = 0.8


def scaled_recipe(
    recipe: Recipe, *, found_tokens: float, tokens: float, context: int, training_tokens: float, most_step_tokens: int
) -> Recipe:
    """Return the recipe for a training of `tokens`, given one that suits a training of `found_tokens`.

    The windows have `context` tokens, and the text has `training_tokens`. For the same budget, nothing changes.
    """
    if tokens == found_tokens:
        return recipe
    stretch = math.sqrt(tokens / found_tokens)
    step_tokens_limit = min(most_step_tokens, training_tokens / FEWEST_STEPS_PER_PASS)
    largest_batch = max(recipe.batch, int(step_tokens_limit / context))
    batch = min(max(1, round(recipe.batch * stretch)), largest_batch)
    rate_factor = (batch / recipe.batch) ** RATE_EXPONENT
    rates = {"lr": _times(recipe.lr, rate_factor), "embedding_lr": _times(recipe.embedding_lr, rate_factor)}
    stretched = recipe.model_copy(update={"batch": batch, **rates})

    usual_before = _usual_regularisers(recipe, found_tokens, context, training_tokens)
    usual_after = _usual_regularisers(stretched, tokens, context, training_tokens)
    return stretched.model_copy(update=_moved_regularisers(recipe, usual_before, usual_after))


def _usual_regularisers(recipe: Recipe, tokens: float, context: int, training_tokens: float) -> Recipe:
    """The recipe with only the decay and the dropout that its passes over the text call for."""
    bare = recipe.model_copy(update={"weight_decay": 0.0, "table_decay": 0.0, "dropout": 0.0})
    return regularised(bare, passes=tokens / training_tokens, steps_per_pass=training_tokens / (recipe.batch * context))


def _moved_regularisers(own: Recipe, before: Recipe, after: Recipe) -> dict[str, float]:
    """A recipe's regularisers, moved as the usual ones move. So it keeps what a search has learned about them."""
    dropout = round(own.dropout + after.dropout - before.dropout, 2)
    return {
        "weight_decay": _moved_decay(own.weight_decay, before.weight_decay, after.weight_decay),
        "table_decay": _moved_decay(own.table_decay, before.table_decay, after.table_decay),
        "dropout": min(max(dropout, 0.0), max(own.dropout, MOST_DROPOUT)),
    }


def _moved_decay(own: float, before: float, after: float) -> float:
    if not (own and before and after):
        return max(own, after)
    return _times(own, after / before)


def _times(value: float, factor: float) -> float:
    """The product, to two digits. A factor of 1 keeps every digit."""
    return value if factor == 1 else float(f"{value * factor:.2g}")
