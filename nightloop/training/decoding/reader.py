"""Reads a sequence's tokens into a model: by replay where that is possible, and else by the model's own `decode`."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from nightloop.kernels.native import build_in_use
from nightloop.kernels.replay import replay_function
from nightloop.models.modules.model import LanguageModel
from nightloop.training.decoding.program import Lane, Program
from nightloop.training.decoding.recorder import record

PREFILL_CHUNK = 256
_recordings: WeakKeyDictionary[nn.Module, tuple[Any, Program | None]] = WeakKeyDictionary()
"""Each model's latest program, after all that it depended on."""


def program_for(model: nn.Module, context: int) -> Program | None:
    """Give a model's recorded step, if it is one of ours, in fp32 on the CPU, and the C kernels are there."""
    if not isinstance(model, LanguageModel) or model.training or not replay_function():
        return None
    weights = [tensor for tensor in chain(model.parameters(), model.buffers()) if tensor.is_floating_point()]
    if not all(weight.is_cpu and weight.dtype == torch.float32 for weight in weights):
        return None
    # A program has copies of the weights, so one of a model that has trained on is out of date.
    sums = [weight.detach().numpy().view("int32").sum(dtype="int32") for weight in weights]
    basis = (sums, context, build_in_use())
    known_basis, program = _recordings.get(model, (None, None))
    if known_basis != basis:
        program = record(model, context)
        _recordings[model] = (basis, program)
    return program


class Reader:
    """One sequence of up to `context` tokens. `logits` are those of its next token, and are overwritten in place."""

    def __init__(self, model: Any, context: int, vocab_size: int) -> None:
        self._model = model
        self._context = context
        self._state = None
        self.program = program_for(model, context)
        self.lane = Lane(self.program) if self.program else None
        self.logits = self.lane.logits if self.lane else torch.empty(vocab_size)
        self.length = 0

    def start(self, ids: Sequence[int]) -> None:
        """Forget all that was read, and read these ids."""
        self._state = None
        self.length = 0
        self.grow(len(ids))
        self.decode(ids)
        if self.lane:
            self.lane.load(self._state)
            self._state = None

    def grow(self, tokens: int) -> None:
        if self.length + tokens > self._context:
            raise ValueError(f"{self.length + tokens} tokens do not fit a context of {self._context}")
        self.length += tokens

    @torch.no_grad()
    def decode(self, ids: Sequence[int]) -> None:
        """Read ids by the model's own `decode`."""
        options = {"last": 1} if isinstance(self._model, LanguageModel) else {}
        device = next(self._model.parameters()).device
        for chunk in torch.tensor([ids], device=device).split(PREFILL_CHUNK, dim=1):
            logits, self._state = self._model.decode(chunk, self._state, **options)
        self.logits.copy_(logits[0, -1])


def read_together(readers: Sequence[Reader], tokens: Sequence[int]) -> None:
    """Read one more token into each of some sequences that have been started. A program's lanes run at once."""
    batches: dict[Program, tuple[list[Lane], list[int]]] = defaultdict(lambda: ([], []))
    for reader, token in zip(readers, tokens, strict=True):
        reader.grow(1)
        if reader.program and reader.lane:
            lanes, their_tokens = batches[reader.program]
            lanes.append(reader.lane)
            their_tokens.append(token)
        else:
            reader.decode([token])
    for program, batch in batches.items():
        program.step(*batch)
