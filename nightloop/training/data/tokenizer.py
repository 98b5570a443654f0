"""A lossless byte-level BPE. The vocabulary's last id is no text: it ends a document."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

# Words, numbers, punctuation and spaces, each of bounded length: merging is quadratic in a word's length.
_WORD = r" ?[\p{L}\p{M}]{1,32}| ?\p{N}{1,8}| ?[^\s\p{L}\p{M}\p{N}]{1,32}|\s{1,64}(?!\S)|\s{1,64}"


def train_tokenizer(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORD), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=vocab_size - 1, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def token_bytes(tokenizer: Tokenizer, vocab_size: int) -> NDArray[np.int64]:
    """How many raw bytes each id stands for. Decoding would miscount a token that is part of a character."""
    lengths = np.zeros(vocab_size, np.int64)
    for token, index in tokenizer.get_vocab().items():
        lengths[index] = len(token)  # the byte-level alphabet has one character per byte
    return lengths
