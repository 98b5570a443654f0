"""The loss and the score. A model only ever maps ids to logits; it never sees a target."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nightloop.kernels.native import tuned
from nightloop.training.data.corpus import Corpus, WindowShape

Predict = Callable[[Tensor, int], Tensor]
"""From ids [B, T] and a count n to the logits [B, n, V] of the last n positions."""
ROWS = 2
"""Every scored batch has this many windows, so the audits need try one shape only."""


class Scored(NamedTuple):
    """One batch of windows, with the model's logits for it and the loss of each target."""

    windows: Tensor
    logits: Tensor
    nats: Tensor
    total: float
    """The bits per byte of the batches so far. After the last it is the score."""


@tuned("loss")
def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits, targets, reduction="none")


def target_nats(logits: Tensor, windows: Tensor) -> Tensor:
    """The loss [B, n] of each of the windows' last n tokens."""
    targets = windows[:, -logits.shape[1] :].to(logits.device)
    return cross_entropy(logits.flatten(0, 1), targets.flatten()).view_as(targets)


def score_batches(
    predict: Predict, corpus: Corpus, window_shape: WindowShape, split: str = "validation"
) -> Iterator[Scored]:
    """Scores the split's fixed windows, a batch at a time."""
    windows = corpus.scored_windows(split, window_shape)
    bits_per_nat = corpus.bits_per_byte(1.0, windows[:, window_shape.prefix :])
    nats_so_far = 0.0
    for rows in torch.from_numpy(windows).split(ROWS):
        full = torch.cat([rows, rows.flip(1)])[:ROWS]  # the filler is not scored
        logits = predict(full[:, :-1], window_shape.output)
        nats = target_nats(logits.double(), full)[: len(rows)].cpu()
        nats_so_far += nats.sum().item()
        yield Scored(windows=full, logits=logits, nats=nats, total=nats_so_far * bits_per_nat)
