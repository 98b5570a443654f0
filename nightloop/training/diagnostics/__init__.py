"""Figures about a trained model's insides, from whichever of its mechanisms have any."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from nightloop.models.modules.model import LanguageModel
from nightloop.training.diagnostics import fly, microtubule

DOCUMENTS = 8
_SOURCES: list[Callable[[LanguageModel, Tensor], dict[str, float]]] = [fly.brain, fly.mushroom_body, microtubule.parts]


def diagnose(model: LanguageModel, windows: Tensor) -> dict[str, float]:
    """On the first few of windows [N, T], in fp32. The model is left as it was."""
    windows, was_training = windows[:DOCUMENTS].to(next(model.parameters()).device), model.training
    model.eval()
    try:
        with torch.no_grad():
            figures = {name: value for source in _SOURCES for name, value in source(model, windows).items()}
    finally:
        model.train(was_training)
    return {name: value for name, value in figures.items() if math.isfinite(value)}
