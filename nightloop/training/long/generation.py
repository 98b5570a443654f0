"""Text from a trained model: cached, streamed, and always in whole characters."""

import codecs
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np

from nightloop.errors import InputError
from nightloop.training.data.chat import MARKS, Turn, as_document, plain
from nightloop.training.data.tokenizer import Codec
from nightloop.training.decoding.reader import Reader, read_together
from nightloop.training.decoding.sampling import Sampler, Sampling
from nightloop.training.long.checkpoint import Trained

__all__ = ["Generation", "Sampling", "advance", "prompt_ids"]
SPEAKERS = {"user": "User:", "assistant": "Assistant:"}
"""For a model that was trained on no chat records."""
SURROGATE = re.compile("[\ud800-\udfff]")


def prompt_ids(trained: Trained, text: str) -> list[int]:
    """The ids of a text that begins a document."""
    return _encoded(trained, MARKS["end"] + plain(text))


def _encoded(trained: Trained, text: str) -> list[int]:
    if SURROGATE.search(text):
        raise InputError("The prompt is not whole Unicode text. Send it as UTF-8.")
    return trained.codec.encode(text)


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
        self._held = ""  # text that may turn out to be the beginning of a stop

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
            [piece] = advance([self])
            if self.fault:
                raise self.fault
            if not self._reader.unread:
                yield piece

    @cached_property
    def _reader(self) -> Reader:
        return Reader(self._trained.model, self._trained.card.context, self._trained.codec.vocab_size)

    @cached_property
    def _sampler(self) -> Sampler:
        model = self._trained.model
        recalls = any(type(part).__name__ == "Recall" for part in model.modules())  # an export has its own class
        return Sampler(self._sampling, self._reader.logits, self.ids, self._trained.card.context, recalls)

    def _give_reader_the_text(self) -> None:
        reader = self._reader
        context = self._trained.card.context
        if reader.unread:
            return
        if reader.length == 0:
            reader.start(self.ids[-context:])
        elif reader.length == context:
            # The model has never seen a longer window, so it starts again from the latest half.
            reader.start(self.ids[-max(1, context // 2) :])
        else:
            reader.append(self.ids[-1])

    def _write(self) -> str:
        """Draws a token once all before it are read, and returns the text that is now sure to stay."""
        if self._reader.unread:
            return ""
        token = self._sampler.draw(self._speller.allowed())
        self.ids.append(token)
        text = self._held + self._speller.spell(token)
        stops = self._sampling.stop
        found = [text.index(stop) for stop in stops if stop in text]
        if found or token in self._ends:
            self.finish_reason = "stop"
            self.is_finished = True
            return text[: min(found, default=None)]
        if len(self.ids) - self.prompt_tokens == self._sampling.max_tokens:
            self.is_finished = True
            return text
        safe = _length_before_partial_stop(text, stops)
        self._held = text[safe:]
        return text[:safe]

    def _attempt(self, work: Callable[[], str | None]) -> str:
        """Does part of a step, and returns its text. A fault ends this generation alone."""
        if self.fault:
            return ""
        try:
            return work() or ""
        except Exception as error:
            self.fault = error
            self.is_finished = True
            return ""


def advance(generations: Sequence[Generation]) -> list[str]:
    """Takes a step in each of some unfinished generations, and returns their pieces of text.

    That costs less than doing so one by one, and gives the same texts. One that is still reading writes none.
    One that fails is finished, with its `fault`, and the others go on.
    """
    for generation in generations:
        generation._attempt(generation._give_reader_the_text)
    read_together([generation._reader for generation in generations if not generation.fault])
    return [generation._attempt(generation._write) for generation in generations]


class Speller:
    """Turns one text's tokens into whole characters."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._pending = b""  # the first bytes of a character
        self._allowed_after: dict[bytes, bytes] = {}

    def allowed(self) -> bytes:
        """A mask of the tokens that keep the text valid UTF-8. A small model would often choose another."""
        if self._pending not in self._allowed_after:
            self._allowed_after[self._pending] = self._mask_after(self._pending)
        return self._allowed_after[self._pending]

    def spell(self, token: int) -> str:
        """The characters that a token completes."""
        text, self._pending = _split(self._pending + self._codec.pieces[token]) or ("", b"")
        return text

    def _mask_after(self, pending: bytes) -> bytes:
        whole, fragments = self._codec.by_wholeness
        allowed = np.zeros_like(whole) if pending else whole.copy()
        allowed[[index for index, piece in fragments.items() if _split(pending + piece)]] = True
        if not allowed.any():  # no token completes the character, so it is dropped
            return self._mask_after(b"")
        return allowed.tobytes()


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


def _split(content: bytes) -> tuple[str, bytes] | None:
    """The whole characters and the start of the next, or None if no text begins so."""
    try:
        text, used = codecs.utf_8_decode(content)
    except UnicodeDecodeError:
        return None
    rest = content[used:]
    begins_surrogate = rest[:1] == b"\xed" and rest[1:] >= b"\xa0"
    if begins_surrogate:  # the decoder lets this pass, though nothing could complete it
        return None
    return text, rest
