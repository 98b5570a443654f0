"""How much a trained model repeats itself at the default sampling, beside the text that it was trained on.

python -m benchmarks.repetition MODEL_DIR ...
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import torch

from benchmarks.timing import print_table
from nightloop.api import Generation, Sampling, load_model
from nightloop.training.data.corpus import Corpus
from nightloop.training.decoding import sampling

PROMPT_TOKENS = 32
TOKENS = 256
TEXTS = 200
ORDER = 8
LOOP_SHARE = 0.5


def repeated_share(ids: Sequence[int], order: int = ORDER) -> float:
    """The share of a text's n-grams that have occurred in it before."""
    grams = [tuple(ids[start : start + order]) for start in range(len(ids) - order + 1)]
    return 1 - len(set(grams)) / len(grams)


def cell(texts: list[list[int]]) -> str:
    shares = [repeated_share(text) for text in texts if len(text) == TOKENS]
    return f"{fmean(shares):.1%} ({fmean(share > LOOP_SHARE for share in shares):.0%})"


def row(folder: Path) -> list[str]:
    trained = load_model(folder)
    ids = Corpus(folder / trained.card.corpus).tokens("validation")
    starts = torch.linspace(0, len(ids) - PROMPT_TOKENS - TOKENS, TEXTS).long().tolist()
    windows = [ids[start : start + PROMPT_TOKENS + TOKENS].tolist() for start in starts]

    def written() -> list[list[int]]:
        texts = []
        for seed, window in enumerate(windows):
            generation = Generation(trained, window[:PROMPT_TOKENS], Sampling(seed=seed, max_tokens=TOKENS))
            "".join(generation)
            texts.append(generation.ids[PROMPT_TOKENS:])
        return texts

    with patch.object(sampling, "COPY_WEIGHT", 0):
        without_cost = written()
    return [str(folder), cell([window[PROMPT_TOKENS:] for window in windows]), cell(without_cost), cell(written())]


if __name__ == "__main__":
    torch.set_num_threads(1)
    title = f"Repeated {ORDER}-grams in {TOKENS} tokens, and texts with over {LOOP_SHARE:.0%} of them"
    print_table(title, ["Model", "Real text", "No cost for copies", "Default"], map(row, map(Path, sys.argv[1:])))
