"""What more time does to a model of a small text: with one schedule, with or without scaling, and with cycles.

python -m benchmarks.small_text CORPUS_FOLDER ANCHOR [--passes 2 4 8 32 128]

The recipe is the default for the first of those budgets, as a champion's might be. Each figure is the best of a
training's validations, which is the model that it keeps.
"""

import argparse
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks.bare_model import with_card
from nightloop.config.budget import Budget
from nightloop.config.defaults import FOR_CPU
from nightloop.config.recipe import Recipe
from nightloop.config.scaling import scaled_recipe
from nightloop.models.anchors import ANCHORS
from nightloop.models.compiler import build
from nightloop.models.files import load
from nightloop.orchestrator.commands.train_recipe import Found, Scale, cycles_for
from nightloop.training.data.corpus import Corpus
from nightloop.training.device import Hardware
from nightloop.training.long.cycles import Cycle
from nightloop.training.long.run import TrainingRun, TrainOptions

CONTEXT = 511


def best_score(anchor: str, corpus: Corpus, options: TrainOptions, cycles: list[Cycle]) -> float:
    """The validation bits per byte of the model that a training keeps."""
    torch.manual_seed(options.seed)
    codec = corpus.codec
    model = build(load(ANCHORS[anchor].path, vocab_size=codec.vocab_size, context=CONTEXT))
    trained = with_card(anchor, model, codec, CONTEXT)
    with tempfile.TemporaryDirectory() as folder:
        training = TrainingRun(Path(folder), trained, corpus, cycles, options, Hardware.take(threads=1), room=2**16)
        validations = [step.validation for step in training.run(stopping=lambda: False) if step.validation]
    return min(validation["bits_per_byte"] for validation in validations)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("anchor")
    parser.add_argument("--passes", type=int, nargs="+", default=[2, 4, 8, 32, 128])
    arguments = parser.parse_args()

    corpus = Corpus(arguments.corpus)
    text = corpus.count("train")
    found_tokens = arguments.passes[0] * text
    params = FOR_CPU.fitted(Budget(tokens=found_tokens), CONTEXT, text).recipe
    found = Found(params=params, tokens=found_tokens, tokens_per_second=None, context=CONTEXT)
    print("| Passes | One schedule, unscaled | One schedule, scaled | `train` |\n|--:|--:|--:|--:|")
    for passes in arguments.passes:
        options = TrainOptions(tokens=passes * text)
        score = partial(best_score, arguments.anchor, corpus, options)
        unscaled = Cycle(end=options.tokens, recipe=Recipe.from_params(params))
        scaled = scaled_recipe(
            unscaled.recipe,
            found_tokens=found_tokens,
            tokens=passes * text,
            context=CONTEXT,
            training_tokens=text,
            most_step_tokens=FOR_CPU.most_step_tokens,
        )
        scale = Scale(options=options, context=CONTEXT, training_tokens=text, defaults=FOR_CPU)
        plans = [(unscaled,), (replace(unscaled, recipe=scaled),), tuple(cycles_for(params, found, {}, scale))]
        scores = {plan: score(list(plan)) for plan in set(plans)}  # on a short budget, some are the same
        print(f"| {passes} | {' | '.join(f'{scores[plan]:.3f}' for plan in plans)} |", flush=True)


if __name__ == "__main__":
    main()
