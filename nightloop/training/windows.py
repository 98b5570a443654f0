"""The windows of a training step: how long they are, and where in the text they start."""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import count

import numpy as np

from nightloop.config.recipe import Recipe
from nightloop.training.data.corpus import Tokens, WindowShape

GOLDEN_SECTION = (5**0.5 - 1) / 2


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


class ShuffledText:
    """Goes through a text in passes, each of which reads it once. It has no state, so a training can resume anywhere.

    A pass cuts the text into blocks of one whole window, and strides through them by the golden section of their
    number. That takes no memory, and spreads any run of steps evenly over the text.
    """

    def __init__(self, length: int, whole: StepShape, seed: int) -> None:
        self._whole = whole
        self._seed = seed
        self._last_start = length - 1 - whole.inputs
        self._blocks = (length - 1) // whole.inputs
        strides = count(round(GOLDEN_SECTION * self._blocks))
        self._stride = next(stride for stride in strides if math.gcd(stride, self._blocks) == 1)

    def starts(self, step: int, shape: StepShape) -> Tokens:
        """Where a step's windows start. A short one is a piece of a block, whose rest the steps around it read."""
        pieces = shape.windows // self._whole.windows
        turn, piece = divmod(step, pieces)
        numbers = range(turn * shape.windows, (turn + 1) * shape.windows)
        return np.array([self._block_start(number) for number in numbers]) + piece * self._whole.inputs // pieces

    def _block_start(self, number: int) -> int:
        passes, index = divmod(number, self._blocks)
        first, offset = _draw_pass(self._seed, passes, self._blocks, self._whole.inputs)
        block = (first + index * self._stride) % self._blocks
        return min(offset + block * self._whole.inputs, self._last_start)


@lru_cache(maxsize=2)
def _draw_pass(seed: int, number: int, blocks: int, block_length: int) -> list[int]:
    """The block that a pass begins with, and by how many tokens its blocks are shifted."""
    return np.random.default_rng([seed, number]).integers([blocks, block_length]).tolist()
