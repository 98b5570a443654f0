"""A trained model's scores beside the baselines', measured as a search measures them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nightloop.training.data.baselines import count_baselines
from nightloop.training.data.corpus import Corpus, WindowShape
from nightloop.training.long.checkpoint import Trained
from nightloop.training.scoring import score_batches

HELD_OUT = ("validation", "test")


@dataclass(frozen=True, kw_only=True)
class SplitScores:
    """Bits per byte on the same tokens of one split."""

    model: float
    baselines: dict[str, float]


def scored_shape(trained: Trained) -> WindowShape:
    """Windows as long as those of the training, whose second half is scored."""
    card = trained.card
    prefix = (card.context + 1) // 2
    return WindowShape(prefix=prefix, output=card.context + 1 - prefix, score_tokens=card.plan["validation_tokens"])


@torch.no_grad()
def score_splits(trained: Trained, corpus: Corpus) -> dict[str, SplitScores]:
    """Score the model and the baselines on each split that was held out."""
    shape = scored_shape(trained)

    def predict(ids: Tensor, last: int) -> Tensor:
        return trained.model(ids.contiguous())[:, -last:]

    scores = {}
    for split in HELD_OUT:
        totals = [batch.total for batch in score_batches(predict, corpus, shape, split)]
        scores[split] = SplitScores(model=totals[-1], baselines=count_baselines(corpus, shape, split))
    return scores
