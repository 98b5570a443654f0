"""The rule that fits a search's first recipe to its budget and its text. docs/training.md has the measurements."""

import math

from nightloop.config.recipe import Params, Recipe
from nightloop.config.space import Choices, Range, Space

FEW_PASSES = 2
"""Beyond this many passes over the training text, a model that is not regularised starts to learn it by heart."""
STEP_TOKENS_PER_ROOT = 1.8
"""A step reads this many tokens, times the square root of those in the whole training."""
MATRIX_DECAY_PER_PASS = 0.5
"""At the peak rate, one pass shrinks a weight by e to this power."""
TABLE_DECAY_PER_ROOT = 1.3
MOST_TABLE_DECAY_PER_PASS = 6.0
"""For a table that power grows with the square root of the passes, so that it forgets what the text has only once."""
FEWEST_STEPS_PER_PASS = 10
"""A shorter pass counts as this long, or the decay would wipe a table out in a step."""
DROPOUT_PER_DOUBLING = 0.12
MOST_DROPOUT = 0.4


def fitted_batch(tokens: float, context: int, most_step_tokens: int) -> int:
    """The windows in a step, a power of two, for a training that reads so many tokens."""
    step_tokens = min(STEP_TOKENS_PER_ROOT * math.sqrt(tokens), most_step_tokens)
    return 2 ** round(math.log2(max(1, step_tokens / context)))


def regularised(recipe: Recipe, passes: float, steps_per_pass: float) -> Recipe:
    """The recipe with the decay and the dropout that so many passes call for."""
    if passes <= FEW_PASSES:
        return recipe
    steps = max(steps_per_pass, FEWEST_STEPS_PER_PASS)
    table_decay_per_pass = min(TABLE_DECAY_PER_ROOT * math.sqrt(passes), MOST_TABLE_DECAY_PER_PASS)
    changes = {
        "weight_decay": max(recipe.weight_decay, _rounded(MATRIX_DECAY_PER_PASS / (recipe.lr * steps))),
        "table_decay": _rounded(table_decay_per_pass / (recipe.embedding_lr * steps)),
        "dropout": round(min(DROPOUT_PER_DOUBLING * math.log2(passes / FEW_PASSES), MOST_DROPOUT), 1),
    }
    return recipe.model_copy(update=changes)


def space_around(params: Params) -> Space:
    """The default space of a search that starts from that recipe."""
    recipe = Recipe.from_params(params)
    batches = {max(1, int(recipe.batch * factor)) for factor in (0.5, 1, 2, 4)}
    space: dict[str, Range | Choices] = {
        "train.lr": _around(recipe.lr, factor=3),
        "train.embedding_lr": _around(recipe.embedding_lr, factor=3),
        "train.batch": Choices(tuple(sorted(batches))),
        "train.momentum": Range(0.6, 0.96),
        "train.weight_decay": _around(recipe.weight_decay, factor=8),
        "train.decay": Choices(("plain", "cautious")),
        "train.positions": Choices(("all", "output")),
        "train.growth": Range(0.0, 0.9, step=0.1),
    }
    if recipe.table_decay:
        space["train.table_decay"] = _around(recipe.table_decay, factor=4)
        space["train.dropout"] = Range(0.0, 0.8, step=0.1)
    return space


def _around(value: float, factor: float) -> Range:
    return Range(_rounded(value / factor), _rounded(value * factor), log=True)


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
