"""Figures about a trained model's insides, from whichever of its mechanisms have any."""

import math
from collections.abc import Callable, Iterable
from itertools import islice

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from nightloop.models.modules.model import LanguageModel
from nightloop.training.diagnostics import fly, microtubule

DOCUMENTS = 8
_SOURCES: list[Callable[[LanguageModel, Tensor], dict[str, float]]] = [fly.brain, fly.mushroom_body, microtubule.parts]


def diagnose(model: LanguageModel, some_windows: Iterable[ArrayLike]) -> dict[str, float]:
    """On the first few windows, in fp32. The model is left as it was."""
    rows = [torch.from_numpy(np.asarray(row).astype(np.int64)) for row in islice(some_windows, DOCUMENTS)]
    windows = torch.stack([row for row in rows if len(row) == len(rows[0])]).to(next(model.parameters()).device)
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            figures = {name: value for source in _SOURCES for name, value in source(model, windows).items()}
    finally:
        model.train(was_training)
    return {name: value for name, value in figures.items() if math.isfinite(value)}
