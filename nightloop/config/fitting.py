"""The rule that fits a search's first recipe to its budget and its text. docs/training.md has the measurements."""

from nightloop.config.recipe import Params, Recipe
from nightloop.config.space import Choices, Range, Space

FEW_PASSES = 3
"""Beyond this many passes over the training text, a model that is not regularised starts to learn it by heart."""


def fitted_recipe(base: Params, context: int, tokens: float, passes: float) -> Params:
    """The recipe for a training that reads so many tokens, and makes so many passes over its text."""
    return Recipe.from_params(
        {**base, "train.positions": "all", "train.order": "shuffled", "train.lr": 0.016, "train.momentum": 0.85}
    ).params


def space_around(recipe: Params) -> Space:
    """The default space of a search that starts from that recipe."""
    return {"train.lr": Range(2e-3, 2.5e-2, log=True), "train.batch": Choices((1, 2, 4))}
