"""Short trainings of `llama` on random tokens, to warm a process up or to time a machine."""

import numpy as np

from nightloop.config.recipe import Recipe
from nightloop.models.anchors import ANCHORS
from nightloop.models.compiler import build
from nightloop.models.files import load
from nightloop.training.cuda_graph import EAGER_STEPS
from nightloop.training.data.corpus import WindowShape
from nightloop.training.device import Hardware
from nightloop.training.job import TrialBudget
from nightloop.training.learner import LocalLearner
from nightloop.training.trainer import Cursor, train


def tokens_per_second(
    hardware: Hardware, window_shape: WindowShape, vocab_size: int, recipe: Recipe, budget: TrialBudget
) -> float:
    """How fast `llama` trains here."""
    model = build(load(ANCHORS["llama"].path, vocab_size=vocab_size)).to(hardware.device)
    learner = LocalLearner.following(recipe, model, hardware, vocab_size)
    stream = np.random.default_rng(0).integers(vocab_size, size=16 * window_shape.window)
    *_, last = train(learner, stream, window_shape, recipe, budget, Cursor.at(0))
    assert last
    return last.tokens / last.seconds


def warm_up(hardware: Hardware) -> None:
    """Takes a few throwaway steps, so that what torch loads on first use is not charged to the first trial."""
    window_shape = WindowShape(prefix=8, output=8, score_tokens=8)
    recipe = Recipe()
    steps = 1 if hardware.device.type == "cpu" else EAGER_STEPS + 1
    budget = TrialBudget(tokens=steps * recipe.batch * (window_shape.window - 1))
    tokens_per_second(hardware, window_shape, vocab_size=257, recipe=recipe, budget=budget)
