"""Whether a model remembers. The same targets are scored with all of their window, and with only its last tokens."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from nightloop.models.modules.model import LanguageModel
from nightloop.stats import interval
from nightloop.training.scoring import target_nats

SHORT_CONTEXTS = (1, 2, 4, 8, 16)
MOST_TARGETS = 16
"""In each window."""
ROWS_AT_ONCE = 32
DECIMALS = 5
"""Smaller differences are rounding errors."""


def memory(model: LanguageModel, windows: Tensor, nats: Tensor) -> dict[str, float]:
    """For each short context, how many nats a target gains from the tokens before it, with a 95% interval.

    `nats` [B, T] has the losses of windows [B, T + 1]. The interval is over the windows, as targets within one are
    not independent.
    """
    length = nats.shape[1]
    first = length // 2  # so that every target has a long context
    places = torch.arange(first, length, max(1, (length - first) // MOST_TARGETS), device=windows.device)
    places = places[-MOST_TARGETS:]

    figures = {}
    for context in SHORT_CONTEXTS:
        if context > first:
            break
        differences = _nats_with_context(model, windows, places, context) - nats[:, places]
        gains = differences.mean(1).tolist()
        name = f"memory_beyond_{context}"
        figures[name] = differences.mean().item()
        if bounds := interval(gains):
            figures[f"{name}.low"], figures[f"{name}.high"] = bounds
    return {name: round(value, DECIMALS) or 0.0 for name, value in figures.items()}


def _nats_with_context(model: LanguageModel, windows: Tensor, places: Tensor, context: int) -> Tensor:
    """The loss [B, places] of the token after each place, when only `context` tokens up to that place are read."""
    starts = places + 1 - context
    pieces = windows.unfold(1, context + 1, 1)[:, starts].flatten(0, 1)  # [B * places, context + 1]
    all_starts = starts.repeat(len(windows))
    losses = []
    for rows, row_starts in zip(pieces.split(ROWS_AT_ONCE), all_starts.split(ROWS_AT_ONCE), strict=True):
        with _positions_from(model, row_starts):
            losses.append(target_nats(model(rows[:, :-1], last=1), rows))
    return torch.cat(losses).view(len(windows), len(places))


@contextmanager
def _positions_from(model: LanguageModel, starts: Tensor) -> Iterator[None]:
    """Keep each token's learned position, or knowing where it stands would pass for memory."""
    table = model.embedding.positions
    if table is None:
        yield
        return

    def move(tokens: nn.Module, ids: object, vectors: Tensor) -> Tensor:
        from_zero = torch.arange(vectors.shape[1], device=starts.device)
        return vectors + table(starts[:, None] + from_zero) - table(from_zero)

    with model.embedding.tokens.register_forward_hook(move):
        yield
