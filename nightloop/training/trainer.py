"""The training loop, with its learning-rate schedule laid over a budget of seconds or of tokens."""

import time
from collections.abc import Iterator

import numpy as np
import torch

from nightloop.runs.recipe import Recipe
from nightloop.runs.records import Point
from nightloop.training.data.corpus import Protocol, Tokens, windows_at
from nightloop.training.job import TrialBudget
from nightloop.training.learner import Learner

CURVE_POINTS = 50


def rate_factor(progress: float, recipe: Recipe) -> float:
    """Up from 0 over the first `warmup` of the budget, and down to 0 over its last `cooldown`."""
    rising = progress / recipe.warmup if recipe.warmup else 1
    falling = (1 - progress) / recipe.cooldown if recipe.cooldown else 1
    return max(0, min(1, rising, falling))


def train(
    learner: Learner, stream: Tokens, protocol: Protocol, recipe: Recipe, budget: TrialBudget, seed: int
) -> Iterator[Point | None]:
    """Yields after every step: a point of the loss curve, or None between points. The last is a point."""
    rng = np.random.default_rng(seed)
    step_tokens = recipe.batch * (protocol.window - 1)
    steps, seconds, points = 0, 0.0, 0
    losses: list[torch.Tensor] = []
    began = time.monotonic()

    def used_after(more_steps: float) -> float:
        return budget.used((steps + more_steps) * step_tokens, seconds + more_steps * seconds / max(steps, 1))

    while True:
        factor = rate_factor(min(used_after(0.5), 1), recipe)  # at the middle of the step, so never quite 0
        starts = rng.integers(len(stream) - protocol.window + 1, size=recipe.batch)
        windows = torch.from_numpy(windows_at(stream, starts, protocol.window))
        losses.append(learner.step(windows, protocol.output, factor))
        steps, seconds = steps + 1, time.monotonic() - began

        spent = used_after(1) > 1  # a step that would overrun is not begun
        if spent or used_after(0) * CURVE_POINTS >= points + 1:
            mean_loss = torch.stack(losses).mean().item()  # waits for a GPU, so read the clock after it
            seconds, points, losses = time.monotonic() - began, int(used_after(0) * CURVE_POINTS), []
            yield Point(steps * step_tokens, seconds, mean_loss)
        else:
            yield None
        if spent:
            return
