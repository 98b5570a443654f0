"""What counting alone achieves on the scored windows. A model above these has learned little."""

import numpy as np

from nightloop.training.data.corpus import Corpus, Tokens, WindowShape, windows_at
from nightloop.training.data.ngrams import Probabilities, kneser_ney, with_cache

CHUNK_TOKENS = 2**20
BACK_OFF = 32
"""The bigram trusts the unigram as much as this many sightings of the previous token."""
NGRAM_TOKENS = 2**22
"""The 5-gram counts no more text than this, which bounds its time and memory."""
STRETCHES = 256
"""A longer text is sampled in this many stretches."""


def count_baselines(corpus: Corpus, window_shape: WindowShape, split: str = "validation") -> dict[str, float]:
    """Return the bits per byte of each baseline, counted on the training split."""
    windows = corpus.scored_windows(split, window_shape)
    targets = windows[:, window_shape.prefix :].ravel()
    previous = windows[:, window_shape.prefix - 1 : -1].ravel()

    unigram, bigram = _unigram_and_bigram(corpus, previous, targets)
    ngram = kneser_ney(_sample(corpus), windows, window_shape.output, corpus.vocab_size)
    ngram_cache = np.array([with_cache(row, window) for row, window in zip(ngram, windows, strict=True)])
    probabilities = {"unigram": unigram, "bigram": bigram, "ngram": ngram, "ngram_cache": ngram_cache}
    return {name: corpus.bits_per_byte(-np.log(own).sum(), targets) for name, own in probabilities.items()}


def _sample(corpus: Corpus) -> Tokens:
    """The training split, or evenly spread stretches of it if it is long."""
    tokens = corpus.tokens("train")
    if len(tokens) <= NGRAM_TOKENS:
        return tokens
    starts = np.arange(STRETCHES) * (len(tokens) // STRETCHES)
    return windows_at(tokens, starts, NGRAM_TOKENS // STRETCHES).ravel()


def _unigram_and_bigram(corpus: Corpus, previous: Tokens, targets: Tokens) -> tuple[Probabilities, Probabilities]:
    """The targets' probabilities under each, from one pass over the whole split."""
    vocab_size = corpus.vocab_size

    # Only the scored pairs are counted: a full table would have vocabulary² cells.
    pairs, pair_of_target = np.unique(previous * vocab_size + targets, return_inverse=True)
    pair_counts = np.zeros(len(pairs), np.int64)
    token_counts = np.zeros(vocab_size, np.int64)
    for start in range(0, corpus.count("train"), CHUNK_TOKENS):
        # Mapped anew each time, so that the pages already counted are let go.
        chunk = np.array(corpus.tokens("train")[start : start + CHUNK_TOKENS + 1], np.int64)
        token_counts += np.bincount(chunk[:CHUNK_TOKENS], minlength=vocab_size)
        seen = np.sort(chunk[:-1] * vocab_size + chunk[1:])
        pair_counts += np.searchsorted(seen, pairs, "right") - np.searchsorted(seen, pairs, "left")

    unigram = (token_counts[targets] + 1) / (token_counts.sum() + vocab_size)
    times_followed = token_counts.copy()
    times_followed[corpus.tokens("train")[-1]] -= 1
    bigram = (pair_counts[pair_of_target] + BACK_OFF * unigram) / (times_followed[previous] + BACK_OFF)
    return unigram, bigram
