"""Text from a trained model: cached, streamed, and always in whole characters."""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from torch import nn

from nightloop.errors import InputError
from nightloop.models.modules.model import LanguageModel
from nightloop.training.data.chat import MARKS, Turn, as_document, plain
from nightloop.training.decoding.reader import Reader
from nightloop.training.decoding.sampling import NOT_FINITE, Sampler, Sampling
from nightloop.training.decoding.spelling import Speller, utf8_transitions
from nightloop.training.decoding.writing import Pace, write_together
from nightloop.training.long.checkpoint import Trained

__all__ = ["Generation", "Sampling", "advance", "prompt_ids"]
SPEAKERS = {"user": "User:", "assistant": "Assistant:"}
"""For a model that was trained on no chat records."""
SURROGATE = re.compile("[\ud800-\udfff]")
AHEAD_SECONDS = 0.0005
"""Tokens are drawn ahead for this long, where a stop or a caller that has had enough may leave them unused."""


def prompt_ids(trained: Trained, text: str) -> list[int]:
    """The ids of a text that begins a document."""
    return _encoded(trained, MARKS["end"] + plain(text))


def _encoded(trained: Trained, text: str) -> list[int]:
    if SURROGATE.search(text):
        raise InputError("The prompt is not whole Unicode text. Send it as UTF-8.")
    return trained.codec.encode(text)


def _has_recall(model: nn.Module) -> bool:
    if isinstance(model, LanguageModel):
        return model.recall is not None
    return any(type(part).__name__ == "Recall" for part in model.modules())  # an export has its own class


class Generation:
    """One continuation of a prompt. It shares no state with any other.

    Iterating gives the new text, a piece for each token. A piece may be empty. `advance` runs several at once.
    """

    def __init__(self, trained: Trained, prompt: list[int], sampling: Sampling) -> None:
        self._trained = trained
        self._sampling = sampling
        self.ids = list(prompt)
        self.prompt_tokens = len(prompt)
        self.finish_reason = "length"
        self.is_finished = False
        self.fault: Exception | None = None
        """What ended it, if it failed. Iterating raises that."""
        self._speller = Speller(trained.codec)
        self._ends = set(trained.codec.marks.values())
        self._drawn: deque[int] = deque()  # and not yet written
        self._held = ""  # text that may turn out to be the beginning of a stop
        self._is_mid_step = False

    @classmethod
    def of_text(cls, trained: Trained, prompt: str, sampling: Sampling) -> "Generation":
        if not prompt.strip():
            raise InputError("The prompt is empty. Give the model some words to go on from.")
        return cls(trained, prompt_ids(trained, prompt), sampling)

    @classmethod
    def of_reply(cls, trained: Trained, turns: Sequence[Turn], sampling: Sampling) -> "Generation":
        """The assistant's next turn in a chat."""
        _, last_message = turns[-1]
        if not last_message.strip():
            raise InputError("The last message is empty. Give the model something to answer.")
        if "user" in trained.codec.marks:
            return cls(trained, _encoded(trained, MARKS["end"] + as_document([*turns, ("assistant", "")])), sampling)
        script = "".join(f"{SPEAKERS[role]} {text.strip()}\n" for role, text in turns) + SPEAKERS["assistant"]
        sampling = sampling.model_copy(update={"stop": [*sampling.stop, f"\n{SPEAKERS['user']}"]})
        return cls(trained, prompt_ids(trained, script), sampling)

    def __iter__(self) -> Iterator[str]:
        while not self.is_finished:
            _draw([self], Pace(seconds=AHEAD_SECONDS))
            yield from self._pieces()
        if self.fault:
            raise self.fault

    @cached_property
    def _reader(self) -> Reader:
        return Reader(self._trained.model, self._trained.card.context, self._trained.codec.vocab_size)

    @cached_property
    def _sampler(self) -> Sampler:
        recalls = _has_recall(self._trained.model)
        transitions = utf8_transitions(self._trained.codec)
        return Sampler(self._sampling, self._reader.logits, self.ids, self._trained.card.context, recalls, transitions)

    def _begin_step(self) -> None:
        """Gives the reader the text that it lacks."""
        reader = self._reader
        context = self._trained.card.context
        self._is_mid_step = True
        if reader.length == 0:
            reader.start(self.ids[-context:])
        elif reader.length == context:
            # The model has never seen a longer window, so it starts again from the latest half.
            reader.start(self.ids[-max(1, context // 2) :])
        else:
            reader.append(self.ids[-1])

    def _end_step(self) -> None:
        if not self.fault:
            self._drawn.extend(self._sampler.take())
        self._is_mid_step = False

    def _recover(self) -> None:
        """Ends a step that was broken off, as by Ctrl-C. C may have read more than the reader has counted."""
        self._reader.clear()
        self._end_step()

    def _pieces(self) -> Iterator[str]:
        """Writes the tokens that have been drawn, and yields a piece for each."""
        while self._drawn and not self.is_finished:
            token = self._drawn.popleft()
            if token == NOT_FINITE:
                self._fail(InputError("The model's logits are not finite, so its training diverged. Train it again."))
            else:
                yield self._write(token)

    def _write(self, token: int) -> str:
        """Adds a token, and returns the text that is now sure to stay."""
        self.ids.append(token)
        text = self._held + self._speller.spell(token)
        stops = self._sampling.stop
        found = [text.index(stop) for stop in stops if stop in text] if stops else []
        if found or token in self._ends:
            self.finish_reason = "stop"
            self.is_finished = True
            return text[: min(found, default=None)]
        if len(self.ids) - self.prompt_tokens == self._sampling.max_tokens:
            self.is_finished = True
            return text
        if not stops:
            return text
        safe = _length_before_partial_stop(text, stops)
        self._held = text[safe:]
        return text[:safe]

    def _fail(self, fault: Exception) -> None:
        self.fault = fault
        self.is_finished = True


def advance(generations: Sequence[Generation], pace: Pace | None = None) -> list[str]:
    """Takes a step in each of some unfinished generations, or more at a given pace, and returns their new text.

    That costs less than doing so one by one, and gives the same texts.
    One that fails is finished, with its `fault`, and the others go on. The steps end early if one finishes.
    """
    pace = pace or Pace()
    if any(generation._sampling.stop for generation in generations):
        pace = replace(pace, seconds=min(pace.seconds, AHEAD_SECONDS))
    _draw(generations, pace)
    return ["".join(generation._pieces()) for generation in generations]


def _draw(generations: Sequence[Generation], pace: Pace) -> None:
    """Draws further tokens for those generations that have written all of theirs."""
    texts = {}
    for generation in generations:
        if generation._is_mid_step:
            generation._recover()
        if generation._drawn or generation.is_finished:
            continue
        try:
            generation._begin_step()
            texts[generation._reader] = generation._sampler
        except Exception as error:
            generation._fail(error)
    write_together(texts, pace)
    for generation in generations:
        generation._end_step()


def _length_before_partial_stop(text: str, stops: Sequence[str]) -> int:
    """How much of the text comes before any ending that could grow into a stop."""
    safe = len(text)
    for stop in stops:
        start = text.find(stop[0])
        while start >= 0 and not stop.startswith(text[start:]):
            start = text.find(stop[0], start + 1)
        if start >= 0:
            safe = min(safe, start)
    return safe
