"""The windows of a training step, which may start short and grow."""

from dataclasses import dataclass

from nightloop.config.recipe import Recipe
from nightloop.training.data.corpus import WindowShape


@dataclass(frozen=True, kw_only=True)
class StepShape:
    """How many windows a step takes, how many tokens the model reads of each, and how many of the last it learns."""

    windows: int
    inputs: int
    learned: int

    @property
    def tokens(self) -> int:
        return self.windows * self.inputs


def step_shapes(window_shape: WindowShape, recipe: Recipe) -> list[StepShape]:
    """The shapes that a training goes through, which end with the task's own.

    Each has windows half as long as the next and twice as many, so that every step reads about as many tokens.
    """
    inputs = window_shape.window - 1
    learned = inputs if recipe.positions == "all" else window_shape.output
    shapes = [StepShape(windows=recipe.batch, inputs=inputs, learned=learned)]
    while recipe.growth and shapes[0].inputs > recipe.first_window:
        longer = shapes[0]
        shorter = StepShape(windows=2 * longer.windows, inputs=longer.inputs // 2, learned=max(1, longer.learned // 2))
        shapes.insert(0, shorter)
    return shapes


def shape_at(progress: float, shapes: list[StepShape], growth: float) -> StepShape:
    """The shape at that share of the budget. The short ones have equal parts of the first share `growth`."""
    *short, whole = shapes
    if not short or progress >= growth:
        return whole
    return shapes[int(progress / growth * len(short))]
