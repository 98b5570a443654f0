"""What each part of the fitted recipe is worth. Every training has the same CPU time, on one thread.

python -m benchmarks.recipes ANCHOR SECONDS CORPUS_FOLDER... [--only defaults q ...] [--seeds 3]

`nightloop data prepare` makes a corpus's folder, and prints where it is.
"""

import argparse
from pathlib import Path
from statistics import fmean

from benchmarks.cpu_trial import WINDOWS, cpu_trial
from nightloop.config.budget import Budget
from nightloop.config.defaults import FOR_CPU
from nightloop.config.recipe import Recipe
from nightloop.training.data.corpus import Corpus


def variants(corpus: Path, seconds: float) -> dict[str, Recipe]:
    """The recipe that a search would start from, the Q protocol's, and the first with one change each."""
    defaults = FOR_CPU.fitted(Budget(trial=seconds), WINDOWS.window - 1, Corpus(corpus).count("train"))
    recipe = Recipe.from_params(defaults.recipe)
    changes = {
        "output": {"positions": "output"},
        "random": {"order": "random"},
        "no-growth": {"growth": 0.0},
        "cautious": {"decay": "cautious"},
        "half-batch": {"batch": max(1, recipe.batch // 2)},
        "double-batch": {"batch": 2 * recipe.batch},
        "half-rates": {"lr": recipe.lr / 2, "embedding_lr": recipe.embedding_lr / 2},
        "double-rates": {"lr": 2 * recipe.lr, "embedding_lr": 2 * recipe.embedding_lr},
        "no-dropout": {"dropout": 0.0},
        "unregularised": {"dropout": 0.0, "table_decay": 0.0, "weight_decay": FOR_CPU.tuned.weight_decay},
    }
    changed = {name: recipe.model_copy(update=change) for name, change in changes.items()}
    return {"defaults": recipe, "q": Recipe()} | {name: other for name, other in changed.items() if other != recipe}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("anchor")
    parser.add_argument("seconds", type=float)
    parser.add_argument("corpora", type=Path, nargs="+")
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()

    print("| Corpus | Recipe | Bits per byte | Passes |\n|---|---|--:|--:|")
    for corpus in options.corpora:
        for name, recipe in variants(corpus, options.seconds).items():
            if options.only and name not in options.only:
                continue
            runs = [cpu_trial(options.anchor, recipe, corpus, options.seconds, seed) for seed in range(options.seeds)]
            passes = fmean(run.tokens for run in runs) / Corpus(corpus).count("train")
            print(f"| {corpus.name} | {name} | {fmean(run.score for run in runs):.3f} | {passes:.2f} |", flush=True)


if __name__ == "__main__":
    main()
