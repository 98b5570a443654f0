"""Perplexity and bits per byte of a trained model, at any context."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from nightloop.training.data.corpus import Tokens
from nightloop.training.long.checkpoint import Trained

BATCH_TOKENS = 1024
NOT_SCORED = -1
LARGEST_EXPONENT = 700
"""A float cannot hold the perplexity of a much larger loss."""


@dataclass(frozen=True, kw_only=True)
class Score:
    """How well a model predicts a text, and how long the text is."""

    loss: float
    """Nats per token."""
    perplexity: float
    bits_per_byte: float
    tokens: int
    bytes: int


class Window(NamedTuple):
    """Tokens that the model reads from a fresh start, with a mask of those after the first that are scored."""

    tokens: Tokens
    scored: NDArray[np.bool_]


class _Piece(NamedTuple):
    """Neighbouring targets: the tokens after the one at `start`, up to the one at `end`."""

    start: int
    end: int


def evaluation_windows(stream: Tokens, context: int, most_tokens: int) -> list[Tokens]:
    """Windows that score no token twice: all of the stream after its first token, or an even sample of it."""
    return [stream[start : start + context + 1] for start in _block_starts(len(stream), context, most_tokens)]


def scored_windows(stream: Tokens, block: int, most_tokens: int, context: int) -> list[Window]:
    """Windows of up to `context` inputs. Whatever that is, their targets are those of `evaluation_windows` for `block`.

    A shorter context cuts each block up. A longer one adds the text before it, and blocks near each other share a
    window as long as each has half the context behind it, or all that the stream has.
    """
    pieces = [
        _Piece(start=start, end=min(start + context, first + block))
        for first in _block_starts(len(stream), block, most_tokens)
        for start in range(first, min(first + block, len(stream) - 1), context)
    ]
    groups: list[list[_Piece]] = []
    for piece in pieces:
        reads_from_the_start = piece.end <= context
        if groups and (reads_from_the_start or piece.end - groups[-1][0].start <= context // 2):
            groups[-1].append(piece)
        else:
            groups.append([piece])
    return [_window_around(group, stream, context) for group in groups]


def _block_starts(length: int, block: int, most_tokens: int) -> list[int]:
    available = math.ceil((length - 1) / block)
    count = min(available, math.ceil(most_tokens / block))
    return [number * available // count * block for number in range(count)]


def _window_around(pieces: Sequence[_Piece], stream: Tokens, context: int) -> Window:
    end = pieces[-1].end
    start = max(0, end - context)
    tokens = stream[start : end + 1]
    scored = np.zeros(len(tokens) - 1, bool)
    for piece in pieces:
        scored[piece.start - start : piece.end - start] = True
    return Window(tokens=tokens, scored=scored)


@torch.no_grad()
def evaluate(trained: Trained, windows: Sequence[Window], chunk: int) -> Score:
    """Scores windows. Each is read in chunks that carry the whole cache, so the chunk's length changes nothing."""
    token_bytes = torch.tensor([len(piece) for piece in trained.codec.pieces])
    nats = 0.0
    tokens = 0
    text_bytes = 0
    for batch, scored in _batches(windows):
        tokens += int(scored.sum())
        text_bytes += int(token_bytes[batch[:, 1:][scored]].sum())
        inputs = batch[:, :-1].to(trained.device)
        labels = batch[:, 1:].where(scored, NOT_SCORED).to(trained.device)
        state = None
        for ids, targets in zip(inputs.split(chunk, dim=1), labels.split(chunk, dim=1), strict=True):
            logits, state = trained.model.decode(ids.contiguous(), state)
            logits = logits.flatten(0, 1).float()
            nats += F.cross_entropy(logits, targets.flatten(), ignore_index=NOT_SCORED, reduction="sum").item()

    loss = nats / tokens
    return Score(
        loss=loss,
        perplexity=math.exp(min(loss, LARGEST_EXPONENT)),
        bits_per_byte=nats / math.log(2) / max(text_bytes, 1),
        tokens=tokens,
        bytes=text_bytes,
    )


def _batches(windows: Sequence[Window]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Stacks windows of equal length, and their masks, about BATCH_TOKENS at a time."""
    for length, equally_long in groupby(windows, key=lambda window: len(window.tokens)):
        tokens, scored = zip(*equally_long, strict=True)
        rows = max(1, BATCH_TOKENS // length)
        token_batches = torch.from_numpy(np.array(tokens, np.int64)).split(rows)
        yield from zip(token_batches, torch.from_numpy(np.array(scored)).split(rows), strict=True)
