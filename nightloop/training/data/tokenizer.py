"""A lossless byte-level BPE, and the few ids that are no text: a document's end, and in a chat who speaks."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from nightloop.errors import InputError
from nightloop.training.data.chat import ANY_MARK, MARKS

FILE = "tokenizer.json"
# Words, numbers, punctuation and spaces, each of bounded length: merging is quadratic in a word's length.
_WORD = r" ?[\p{L}\p{M}]{1,32}| ?\p{N}{1,8}| ?[^\s\p{L}\p{M}\p{N}]{1,32}|\s{1,64}(?!\S)|\s{1,64}"
# The byte-level alphabet: a printable byte is itself, and the others are numbered from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {0x100 + place: byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


@dataclass(frozen=True)
class Codec:
    tokenizer: Tokenizer
    vocab_size: int
    marks: dict[str, int]

    @cached_property
    def pieces(self) -> list[bytes]:
        """What each id stands for. A piece may be part of a character; a mark's, or a spare id's, is empty."""
        pieces = [b""] * self.vocab_size
        for token, index in self.tokenizer.get_vocab(with_added_tokens=False).items():
            pieces[index] = token.translate(_BYTE_OF).encode("latin-1", "replace")
        for index, added in self.tokenizer.get_added_tokens_decoder().items():
            pieces[index] = b"" if added.special else added.content.encode()
        return pieces

    @cached_property
    def by_wholeness(self) -> tuple[NDArray[np.bool_], dict[int, bytes]]:
        """Which ids are marks or whole characters, and the pieces that are not."""
        fragments = {index: own for index, own in enumerate(self.pieces) if own.decode(errors="ignore").encode() != own}
        whole = [
            (bool(own) and index not in fragments) or index in self.marks.values()
            for index, own in enumerate(self.pieces)
        ]
        return np.array(whole), fragments

    @cached_property
    def id(self) -> str:
        merges = json.loads(self.tokenizer.to_str())["model"].get("merges")
        return hashlib.sha256(repr((self.pieces, merges, sorted(self.marks.items()))).encode()).hexdigest()[:16]

    def encode(self, *texts: str) -> list[int]:
        """One after another. They may hold marks."""
        parts = [part for text in texts for part in ANY_MARK.split(text) if part]
        marks = {MARKS[name]: [index] for name, index in self.marks.items()}
        coded = self.tokenizer.encode_batch_fast(parts, add_special_tokens=False)
        return [index for part, own in zip(parts, coded, strict=True) for index in marks.get(part) or own.ids]

    def with_marks(self, *names: str) -> "Codec":
        """Those that it lacks get new ids at the end."""
        new = {name: self.vocab_size + place for place, name in enumerate(n for n in names if n not in self.marks)}
        return replace(self, vocab_size=self.vocab_size + len(new), marks=self.marks | new)


def train_codec(texts: Iterable[str], vocab_size: int, chat: bool) -> Codec:
    marks = {name: vocab_size - 1 - place for place, name in enumerate(list(MARKS)[: 3 if chat else 1])}
    if vocab_size < 256 + len(marks):
        raise InputError(f"chat records need a task.vocab_size of at least {256 + len(marks)}.")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORD), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=vocab_size - len(marks), initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator((part for text in texts for part in ANY_MARK.split(text)[::2]), trainer)
    return Codec(tokenizer, vocab_size, marks)


def read_tokenizer(path: Path) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{path} is not a whole tokenizer.json: {str(error)[:200]}.") from None
    if not isinstance(tokenizer.decoder, decoders.ByteLevel):
        raise InputError(f"{path} is not a byte-level BPE, as GPT-2's is, so its bits per byte could not be counted.")
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True  # in a text, their spelling is text
    return tokenizer


def existing_codec(path: Path) -> Codec:
    """Somebody else's tokenizer."""
    tokenizer = read_tokenizer(path)
    special = {added.content: index for index, added in tokenizer.get_added_tokens_decoder().items() if added.special}
    ends = {"end": special["<|endoftext|>"]} if "<|endoftext|>" in special else {}
    return Codec(tokenizer, max(tokenizer.get_vocab().values()) + 1, ends).with_marks("end")
