"""How the next token is drawn from a model's logits."""

import ctypes
import math
import random
from collections.abc import Sequence
from typing import Annotated

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from nightloop.config.fields import Section
from nightloop.errors import InputError
from nightloop.kernels.sampling import Rules, draw_function

MOST_TOKENS = 16384
COPY_WEIGHT = 3
"""Each token of a copy counts as so many repetition penalties. With 3, texts repeat about as much as real ones do."""
LONGEST_COPY = 255
FORBIDDEN, END, START = range(3)
"""The first states of a sampler's transitions, as in sampling.c."""
NOT_FINITE = -1
"""What is drawn in place of a token, if the logits are not finite."""


class Sampling(Section):
    """How the next token is drawn, and when the text ends."""

    temperature: Annotated[float, Field(ge=0, le=100)] = 0.8
    top_k: Annotated[int, Field(ge=0)] = 40
    top_p: Annotated[float, Field(ge=0, le=1)] = 0.92
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.08
    max_tokens: Annotated[int, Field(ge=1, le=MOST_TOKENS)] = 256
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: Annotated[list[Annotated[str, Field(min_length=1, max_length=200)]], Field(max_length=16)] = Field(default=[])


def copy_cost(sampling: Sampling) -> float:
    """What each token of a copy takes off the logit of the token that would carry the copy on."""
    return COPY_WEIGHT * math.log(sampling.repetition_penalty)


def copy_lengths(written: Sequence[int]) -> dict[int, int]:
    """For each token that would carry on a copy, give the length of the text's longest ending that it has followed."""
    lengths: dict[int, int] = {}
    for place, token in enumerate(written):
        length = 0
        while length < min(place, LONGEST_COPY) and written[place - 1 - length] == written[-1 - length]:
            length += 1
        if length > lengths.get(token, 0):
            lengths[token] = length
    return lengths


def ranked_shares(
    logits: Tensor, seen: Sequence[int], sampling: Sampling, written: Sequence[int] = ()
) -> tuple[Tensor, Tensor]:
    """Give the best tokens and their probabilities, after the penalties, the temperature, top-k and top-p.

    The repetition penalty is transformers', on the tokens `seen`. It scales a logit, so it does nothing to one near 0.
    That is where recall puts a token that it copies, so copies of what is `written` have a cost of their own.
    """
    logits = logits.double().clone()
    repeated = torch.tensor(seen, dtype=torch.long).unique()
    plain_logits = logits[repeated]
    penalty = sampling.repetition_penalty
    logits[repeated] = torch.where(plain_logits > 0, plain_logits / penalty, plain_logits * penalty)
    copies = copy_lengths(written)
    logits[list(copies)] -= copy_cost(sampling) * logits.new_tensor(list(copies.values()))

    best, tokens = logits.topk(_top_k(sampling, len(logits)))
    shares = ((best - best[0]) / (sampling.temperature or 1)).softmax(0)
    beyond_top_p = shares.cumsum(0)[:-1] >= sampling.top_p  # the token that crosses it stays
    shares[1:].masked_fill_(beyond_top_p, 0)
    return tokens, shares / shares.sum()


def _top_k(sampling: Sampling, vocab_size: int) -> int:
    is_greedy = sampling.temperature == 0
    return 1 if is_greedy else min(sampling.top_k or vocab_size, vocab_size)


class Sampler:
    """Draws one text's tokens, each from what `logits` holds at the time. It does so in C, where the kernels are.

    `transitions` [states, vocab_size] gives the state that each token leads to, or FORBIDDEN if it may not follow.
    """

    def __init__(
        self,
        sampling: Sampling,
        logits: Tensor,
        prompt: Sequence[int],
        context: int,
        recalls: bool,
        transitions: NDArray[np.uint8],
    ) -> None:
        self._sampling = sampling
        self._logits = logits
        self._recalls = recalls
        self._transitions = transitions
        seen = prompt[-context:]
        vocab_size = len(logits)
        if not 0 <= min(seen) <= max(seen) < vocab_size:  # C would write outside its scores
            raise InputError(f"The prompt has an id that is not among the model's {vocab_size}.")
        if transitions.shape[1] != vocab_size:
            raise InputError(f"The tokenizer has {transitions.shape[1]} ids, and the model has {vocab_size}.")
        self._taken = len(seen)
        self._ids = np.zeros(len(seen) + sampling.max_tokens, np.int64)
        self._ids[: len(seen)] = seen
        generator = random.Random(None if sampling.seed is None else sampling.seed % 2**64)
        self._uniforms = np.fromiter(iter(generator.random, None), np.float64, sampling.max_tokens)

        self._draw_in_c = draw_function()
        self._scratch: dict[str, NDArray[np.generic]] = {
            "scores": np.empty(vocab_size, np.float32),
            "copied": np.empty(vocab_size, np.uint8),
            "heap": np.empty(vocab_size + 1, np.int64),
        }
        self._rules = Rules(
            temperature=sampling.temperature or 1,
            top_p=sampling.top_p,
            repetition_penalty=sampling.repetition_penalty,
            copy_cost=copy_cost(sampling) if recalls else 0,
            top_k=_top_k(sampling, vocab_size),
            vocab_size=vocab_size,
            context=context,
            prompt_tokens=len(seen),
            longest_copy=LONGEST_COPY,
            max_tokens=sampling.max_tokens,
            count=len(seen),
            state=START,
            logits=logits.data_ptr(),
            uniforms=self._uniforms.ctypes.data,
            transitions=transitions.ctypes.data,
            ids=self._ids.ctypes.data,
            **{name: room.ctypes.data for name, room in self._scratch.items()},
        )
        self.address = ctypes.addressof(self._rules)

    def draw(self) -> None:
        """Draw the next token, for `take` to give, unless the text has ended."""
        if self._draw_in_c:
            self._draw_in_c(self.address)
        elif self._rules.state != END:
            self._draw_plainly()

    def take(self) -> list[int]:
        """Give the tokens that have been drawn since the last call."""
        tokens = self._ids[self._taken : self._rules.count].tolist()
        self._taken += len(tokens)
        return tokens

    def _draw_plainly(self) -> None:
        rules = self._rules
        oldest = max(0, rules.count - rules.context)
        seen = self._ids[oldest : rules.count].tolist()
        written = self._ids[max(oldest, rules.prompt_tokens) : rules.count].tolist() if self._recalls else []
        next_states = self._transitions[rules.state]
        logits = self._logits.masked_fill(torch.from_numpy(next_states == FORBIDDEN), -torch.inf)
        tokens, shares = ranked_shares(logits, seen, self._sampling, written)
        is_passed = shares.cumsum(0) > self._uniforms[rules.count - rules.prompt_tokens]
        token = NOT_FINITE if shares.isnan().any() else int(tokens[is_passed.int().argmax()])
        self._ids[rules.count] = token
        rules.count += 1
        is_last = token == NOT_FINITE or rules.count == len(self._ids)
        rules.state = END if is_last else next_states[token]
