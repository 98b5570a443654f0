"""The loss and the score. A model only ever maps ids to logits; it never sees a target."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from nightloop.training.data.corpus import Corpus, Protocol
from nightloop.training.hardware import Hardware

Model = Callable[[Tensor, int], Tensor]
"""From ids [B, T] and a count n to the logits [B, n, V] of the last n positions."""


def output_nats(model: Model, windows: Tensor, protocol: Protocol, hardware: Hardware, exact: bool = False) -> Tensor:
    """The loss [B, output] of each output token. The prefix is read, and gradients flow through it."""
    with hardware.autocast():
        logits = model(windows[:, :-1], protocol.output)
    targets = windows[:, protocol.prefix :]
    logits = logits.double() if exact else logits.float()
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)


def running_score(
    model: Model, corpus: Corpus, protocol: Protocol, hardware: Hardware, batch: int, split: str = "validation"
) -> Iterator[float]:
    """Bits per byte of the split's fixed windows, summed batch by batch. The last value is the score."""
    windows = corpus.scored_windows(split, protocol)
    bits_per_nat = corpus.bits_per_byte(1.0, windows[:, protocol.prefix :])
    total = 0.0
    for rows in torch.from_numpy(windows).split(batch):
        with torch.no_grad():
            total += output_nats(model, rows.to(hardware.device), protocol, hardware, exact=True).sum().item()
        yield total * bits_per_nat
