"""Reads a sequence's tokens into a model: by replay where that is possible, and else by the model's own `decode`."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary, finalize

import torch
from torch import nn

from nightloop.kernels.native import build_in_use, has_hooks
from nightloop.kernels.writing import write_function
from nightloop.models.modules.model import LanguageModel
from nightloop.models.modules.parts import State
from nightloop.training.decoding.program import Lane, Program
from nightloop.training.decoding.recorder import record

PREFILL_CHUNK = 256
MOST_REPLAYED_AT_START = 512
"""Up to this many tokens, replaying a prompt is quicker than `decode` on one thread."""
MOST_REPLAYED_WITH_SCAN = 20
"""The same for a model with a scan, for which `decode` has a kernel."""
PLAIN_TYPES = frozenset({bool, int, float, str})
_recordings: WeakKeyDictionary[nn.Module, tuple[Any, Program | None]] = WeakKeyDictionary()
"""Each model's latest program, after all that it depended on."""
_frozen: WeakKeyDictionary[nn.Module, dict[int, Program | None]] = WeakKeyDictionary()
"""The programs of the models that will not change, by their contexts."""
_openings: WeakKeyDictionary[Program, tuple[int, State]] = WeakKeyDictionary()
"""The first token of each program's latest sequence, and the state after it."""


def program_for(model: nn.Module, context: int) -> Program | None:
    """Give a model's recorded step, if it is one of ours, in fp32 on the CPU, with no hooks, and C is there."""
    if context in _frozen.get(model, ()):
        return _frozen[model][context]
    if not isinstance(model, LanguageModel) or model.training or has_hooks(model) or not write_function():
        return None
    modules = list(model.modules())
    tensors = [tensor for module in modules for tensor in chain(module._parameters.values(), module._buffers.values())]
    weights = [tensor for tensor in tensors if tensor is not None and tensor.is_floating_point()]
    if not all(weight.is_cpu and weight.dtype == torch.float32 for weight in weights):
        return None
    # A program has copies of the weights, so one of a model that has trained on is out of date.
    sums = [weight.detach().numpy().view("int32").sum(dtype="int32") for weight in weights]
    basis = (sums, _plain_attributes(modules), context, build_in_use())
    known_basis, program = _recordings.get(model, (None, None))
    if known_basis != basis:
        program = record(model, context)
        _recordings[model] = (basis, program)
    return program


def freeze(model: nn.Module, context: int) -> Program | None:
    """Give the program of a model that will never change again, so that no later text has to check every weight."""
    program = program_for(model, context)
    _frozen.setdefault(model, {})[context] = program
    return program


def _plain_attributes(modules: list[nn.Module]) -> list[Any]:
    """List the modules' numbers and names, such as a level of anesthesia. A program holds them as constants."""
    return [value for module in modules for value in vars(module).values() if type(value) in PLAIN_TYPES]


class Reader:
    """One sequence of up to `context` tokens. Once none is `unread`, `logits` are those of the token that follows.

    They are overwritten in place, and are valid only while the reader exists.
    """

    def __init__(self, model: Any, context: int, vocab_size: int) -> None:
        self._model = model
        self._context = context
        self._state = None
        self.program = program_for(model, context)
        self.lane = self._borrow_lane(self.program) if self.program else None
        # The sampler's C reads them, whatever torch's defaults are.
        self.logits = self.lane.logits if self.lane else torch.empty(vocab_size, dtype=torch.float32, device="cpu")
        self.unread: int | None = None
        """The last token, while it waits for a step of the lane."""
        self.length = 0
        """How many tokens it has, read or not."""

    def clear(self) -> None:
        """Forget the sequence."""
        self._state = None
        self.unread = None
        self.length = 0

    def start(self, ids: Sequence[int]) -> None:
        """Begin a new sequence with these ids. The last may be left to `read_together`."""
        self.clear()
        self._grow(len(ids))
        if self.lane is None or self.program is None:
            self.decode(ids)
        elif _is_worth_replaying(self.program, len(ids)):
            self.lane.load(self._state_after(ids[0], self.program))
            self.program.prompt.read(self.lane.address, ids[1:-1])
            self.unread = ids[-1]
        else:
            self.decode(ids)
            self.lane.load(self._state)
            self._state = None

    def append(self, token: int) -> None:
        """Add a token, once the last is read. If there is a lane, it is left to `read_together`."""
        assert self.unread is None
        self._grow(1)
        if self.lane:
            self.unread = token
        else:
            self.decode([token])

    def room(self) -> int:
        """Say how many more tokens it can read, counting the unread one."""
        return self._context - self.length + 1

    def count_as_read(self, tokens: int) -> None:
        """Catch up with C, which has read so many tokens into the lane: the unread one, and then those it drew."""
        self.unread = None
        self._grow(tokens - 1)

    @torch.no_grad()
    def decode(self, ids: Sequence[int]) -> None:
        """Read ids by the model's own `decode`."""
        options = {"last": 1} if isinstance(self._model, LanguageModel) else {}
        device = next(self._model.parameters()).device
        for chunk in torch.tensor([ids], device=device).split(PREFILL_CHUNK, dim=1):
            logits, self._state = self._model.decode(chunk, self._state, **options)
        self.logits.copy_(logits[0, -1])

    def _borrow_lane(self, program: Program) -> Lane:
        try:
            lane = program.spare_lanes.pop()
        except IndexError:
            lane = Lane(program)
        finalize(self, program.spare_lanes.append, lane)
        return lane

    def _grow(self, tokens: int) -> None:
        if self.length + tokens > self._context:
            raise ValueError(f"{self.length + tokens} tokens do not fit a context of {self._context}")
        self.length += tokens

    def _state_after(self, token: int, program: Program) -> State:
        """Give the state after a first token, which a tape cannot read. Nearly all texts begin with the same one."""
        known_token, state = _openings.get(program, (None, None))
        if known_token != token:
            with torch.no_grad():
                _, state = self._model.decode(torch.tensor([[token]]))
            _openings[program] = (token, state)
        return state


def _is_worth_replaying(program: Program, tokens: int) -> bool:
    if tokens == 1 or not program.is_all_native:
        return False
    if tokens <= MOST_REPLAYED_WITH_SCAN:
        return True
    return not program.prompt.has_scan and tokens <= MOST_REPLAYED_AT_START // torch.get_num_threads()


def read_together(readers: Sequence[Reader]) -> None:
    """Read the unread token of each sequence that has one. The lanes of one program run at once."""
    batches: dict[Program, dict[Lane, int]] = defaultdict(dict)
    for reader in readers:
        if reader.program and reader.lane and reader.unread is not None:
            batches[reader.program][reader.lane] = reader.unread
            reader.unread = None
    for program, tokens in batches.items():
        program.step(tokens)
