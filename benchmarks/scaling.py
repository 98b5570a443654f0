"""Whether a recipe that was tuned for a short training does better at 16 times the budget if it is scaled.

python -m benchmarks.scaling CORPUS_FOLDER ANCHOR... [--seconds 1.25] [--seeds 3]

Every training is on one thread and a clock of CPU time. `nightloop data prepare` prints where a corpus's folder is.
"""

import argparse
from pathlib import Path
from statistics import fmean

from benchmarks.cpu_trial import WINDOWS, Measured, cpu_trial
from nightloop.config.budget import Budget
from nightloop.config.defaults import FOR_CPU
from nightloop.config.recipe import Recipe
from nightloop.config.scaling import scaled_recipe
from nightloop.training.data.corpus import Corpus

FACTOR = 16
CONTEXT = WINDOWS.window - 1
TUNING_SEED = 100


def neighbours(recipe: Recipe, name: str) -> list[Recipe]:
    """The recipe with one parameter a step lower, and a step higher."""
    value = getattr(recipe, name)
    steps = {
        "batch": {max(1, value // 2), 2 * value},
        "momentum": {0.7, 0.92},
        "growth": {0.2, 0.8},
    }
    values = steps.get(name, {value / 2, 2 * value}) - {value}
    return [recipe.model_copy(update={name: other}) for other in sorted(values)]


def tuned(anchor: str, corpus: Path, seconds: float) -> tuple[Recipe, Measured]:
    """The best recipe that one round of coordinate descent finds, from the default for that budget."""
    defaults = FOR_CPU.fitted(Budget(trial=seconds), CONTEXT, Corpus(corpus).count("train"))
    recipe = Recipe.from_params(defaults.recipe)
    best = cpu_trial(anchor, recipe, corpus, seconds, TUNING_SEED)
    for name in ("batch", "lr", "embedding_lr", "momentum", "growth"):
        for other in neighbours(recipe, name):
            measured = cpu_trial(anchor, other, corpus, seconds, TUNING_SEED)
            if measured.score < best.score:
                recipe, best = other, measured
    return recipe, best


def scaled_up(recipe: Recipe, found: Measured, corpus: Path) -> Recipe:
    return scaled_recipe(
        recipe,
        found_tokens=found.tokens,
        tokens=FACTOR * found.tokens,
        context=CONTEXT,
        training_tokens=Corpus(corpus).count("train"),
        most_step_tokens=FOR_CPU.most_step_tokens,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("anchors", nargs="+")
    parser.add_argument("--seconds", type=float, default=1.25)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()

    print("| Anchor | Short | Long, unscaled | Long, scaled | Gain on each seed | Changed |\n|---|--:|--:|--:|---|---|")
    for anchor in options.anchors:
        recipe, found = tuned(anchor, options.corpus, options.seconds)
        scaled = scaled_up(recipe, found, options.corpus)
        before, after = [], []
        for seed in range(options.seeds):
            before.append(cpu_trial(anchor, recipe, options.corpus, FACTOR * options.seconds, seed).score)
            after.append(cpu_trial(anchor, scaled, options.corpus, FACTOR * options.seconds, seed).score)
        gains = ", ".join(f"{old - new:.3f}" for old, new in zip(before, after, strict=True))
        changed = ", ".join(
            f"{name} {old} to {new}" for (name, old), (_, new) in zip(recipe, scaled, strict=True) if old != new
        )
        print(
            f"| {anchor} | {found.score:.3f} | {fmean(before):.3f} | {fmean(after):.3f} | {gains} | {changed} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
