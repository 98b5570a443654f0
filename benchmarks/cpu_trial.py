"""One training on a clock of CPU time, whose score does not depend on how busy the machine is.

python -m benchmarks.cpu_trial CORPUS_FOLDER ANCHOR_OR_FILE SECONDS [seed=1] [positions=all] [growth=0.6] ...
"""

import sys
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from nightloop.config.recipe import Recipe
from nightloop.models.anchors import setting_files
from nightloop.models.compiler import build
from nightloop.models.files import read_document
from nightloop.models.parse import parse
from nightloop.training.data.corpus import Corpus, WindowShape
from nightloop.training.device import Hardware
from nightloop.training.job import TrialBudget
from nightloop.training.learner import LocalLearner
from nightloop.training.scoring import score_batches
from nightloop.training.trainer import Cursor, train
from nightloop.training.warmup import warm_up

WINDOWS = WindowShape(prefix=256, output=256, score_tokens=16384)
"""The windows that a search scores by default."""


@dataclass(frozen=True, kw_only=True)
class Measured:
    """The validation bits per byte of one training, and how many tokens it read."""

    score: float
    tokens: int


def cpu_trial(
    setting: str | dict[str, Any],
    recipe: Recipe,
    corpus_folder: Path | str,
    budget: float | TrialBudget,
    seed: int = 0,
    windows: WindowShape = WINDOWS,
) -> Measured:
    """Trains an anchor, a file or a setting's JSON on one thread, and scores it. A bare `budget` is CPU seconds."""
    hardware = _warm_hardware()
    corpus = Corpus(Path(corpus_folder))
    document = read_document(setting_files(setting, Path())[0]) if isinstance(setting, str) else setting
    if not isinstance(budget, TrialBudget):
        budget = TrialBudget(seconds=budget)

    torch.manual_seed(seed)
    model = build(parse(document, vocab_size=corpus.vocab_size, context=windows.window - 1))
    learner = LocalLearner.following(recipe, model, hardware, corpus.vocab_size)
    *_, last = train(learner, corpus.tokens("train"), windows, recipe, budget, Cursor.at(seed), clock=time.process_time)
    *_, scored = score_batches(learner.logits, corpus, windows)
    return Measured(score=scored.total, tokens=last.tokens)


@cache
def _warm_hardware() -> Hardware:
    hardware = Hardware.take(threads=1)
    warm_up(hardware)
    return hardware


def main(corpus_folder: str, setting: str, seconds: str, *assignments: str) -> None:
    stated = dict(assignment.split("=") for assignment in assignments)
    seed = int(stated.pop("seed", 0))
    measured = cpu_trial(setting, Recipe.from_params(stated), corpus_folder, float(seconds), seed)
    print(f"{measured.score:.4f} bits per byte after {measured.tokens:,} tokens")


if __name__ == "__main__":
    main(*sys.argv[1:])
