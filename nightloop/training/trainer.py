"""The training loop, with its learning-rate schedule laid over a budget of seconds or of tokens."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from nightloop.config.recipe import Recipe
from nightloop.runs.ledger.records import Point
from nightloop.training.data.corpus import Tokens, WindowShape, windows_at
from nightloop.training.job import TrialBudget
from nightloop.training.learner import Learner
from nightloop.training.windows import ShuffledText, shape_at, step_shapes

CURVE_POINTS = 50


@dataclass
class Cursor:
    """Where a training stands. The trainer keeps it current, and can go on from it."""

    seed: int
    rng: np.random.Generator
    steps: int = 0
    tokens: int = 0
    seconds: float = 0.0
    rate: float = 0.0
    """The last step's share of the peak learning rates."""
    finished: bool = False

    @classmethod
    def at(cls, seed: int) -> "Cursor":
        """The start of a training with this seed."""
        return cls(seed=seed, rng=np.random.default_rng(seed))


def rate_factor(progress: float, recipe: Recipe) -> float:
    """The share of the peak rate. It goes up from 0 over `warmup`, and down to 0 over `cooldown`."""
    rising = progress / recipe.warmup if recipe.warmup else 1
    falling = (1 - progress) / recipe.cooldown if recipe.cooldown else 1
    return max(0, min(1, rising, falling))


def train(
    learner: Learner,
    stream: Tokens,
    window_shape: WindowShape,
    recipe: Recipe,
    budget: TrialBudget,
    cursor: Cursor,
    schedule: Callable[[float], float] | None = None,
    points: int = CURVE_POINTS,
    clock: Callable[[], float] = time.monotonic,
) -> Iterator[Point | None]:
    """Trains on windows of the stream until the budget is spent.

    It yields after every step: a point of the loss curve, or None between points. The last is always a point.
    """
    shapes = step_shapes(window_shape, recipe)
    step_tokens = shapes[-1].tokens  # no step reads more
    shuffled = ShuffledText(len(stream), shapes[-1], cursor.seed)
    began = clock() - cursor.seconds

    def progress_after(more_steps: float) -> float:
        """The share of the budget that will be used, at the pace so far."""
        tokens = cursor.tokens + more_steps * step_tokens
        seconds = cursor.seconds * (1 + more_steps / max(cursor.steps, 1))
        return budget.used(tokens, seconds)

    def points_due() -> int:
        return int(progress_after(0) * points)

    points_given = points_due()
    while not cursor.finished:
        progress = min(progress_after(0.5), 1)  # at the middle of the step, so the rate is never quite 0
        cursor.rate = schedule(progress) if schedule else rate_factor(progress, recipe)
        shape = shape_at(progress, shapes, recipe.growth)
        if recipe.order == "shuffled":
            starts = shuffled.starts(cursor.steps, shape)
        else:
            starts = cursor.rng.integers(len(stream) - shape.inputs, size=shape.windows)
        windows = torch.from_numpy(windows_at(stream, starts, shape.inputs + 1))
        learner.step(windows, shape.learned, cursor.rate)
        cursor.steps += 1
        cursor.tokens += shape.tokens
        cursor.seconds = clock() - began

        cursor.finished = progress_after(1) > 1  # a step that would overrun is not begun
        if cursor.finished or points_due() > points_given:
            mean_loss = learner.mean_loss()  # waits for a GPU, so read the clock after it
            cursor.seconds = clock() - began
            points_given = points_due()
            yield Point(tokens=cursor.tokens, seconds=cursor.seconds, loss=mean_loss)
        else:
            yield None
