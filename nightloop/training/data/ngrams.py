"""Language models that only count. Each gives the probability of a window's tokens, from the tokens before them.

Both number their n-grams one order at a time: an n-gram's key is its context's number and its last token. So a key
fits 64 bits whatever the order and the vocabulary.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nightloop.training.data.corpus import Tokens

ORDER = 5
LEAST_DISCOUNT = 0.1
"""On very little text the estimate of a discount may be 0, which would leave nothing for what was never seen."""
CACHE_PRIORS = (20_000, 25, 8, 2)
"""For a context of 0, 1, 2 and 3 tokens: as how many sightings of it in the window the estimate so far counts."""
UNSEEN = -1
Probabilities = NDArray[np.float64]
Numbers = NDArray[np.int64]


class _Table(NamedTuple):
    """The distinct n-grams of one order, by their keys in ascending order. An n-gram's number is its place here."""

    keys: Numbers
    counts: Numbers


def kneser_ney(text: Tokens, windows: Tokens, scored: int, vocab_size: int) -> Probabilities:
    """Interpolated, modified Kneser-Ney (Chen and Goodman, 1998), counted on `text`.

    It gives the probabilities [N, scored] of the last tokens of each window.
    """
    windows = windows[:, -(scored + ORDER - 1) :]
    probabilities = np.full(windows.shape, 1 / vocab_size)
    contexts = np.zeros(windows.shape, np.int64)  # every token has the empty context, whose number is 0
    for table in _tables(text, vocab_size):
        discounts = _discounts(table.counts)
        # A context's n-grams are neighbours in the table. An unseen context has a negative key, and so has none.
        first = np.searchsorted(table.keys, contexts * vocab_size)
        end = np.searchsorted(table.keys, (contexts + 1) * vocab_size)
        total = _sums(table.counts, first, end)
        left_over = _sums(discounts, first, end)

        numbers = _look_up(table.keys, contexts * vocab_size + windows)
        kept = np.where(numbers == UNSEEN, 0, table.counts[numbers] - discounts[numbers])
        np.divide(kept + left_over * probabilities, total, out=probabilities, where=total > 0)

        contexts = np.full(windows.shape, UNSEEN)
        contexts[:, 1:] = numbers[:, :-1]
    return probabilities[:, -scored:]


def with_cache(probabilities: Probabilities, window: Tokens) -> Probabilities:
    """Mix into the probabilities of a window's last tokens what followed the same contexts earlier in that window."""
    mixed = np.zeros(len(window))
    mixed[-len(probabilities) :] = probabilities
    base = window.max() + 1
    contexts = np.zeros(len(window), np.int64)
    for length, prior in enumerate(CACHE_PRIORS):
        _, numbers = np.unique(contexts * base + window[length:], return_inverse=True)
        mixed[length:] = (_seen_before(numbers) + prior * mixed[length:]) / (_seen_before(contexts) + prior)
        contexts = numbers[:-1]
    return mixed[-len(probabilities) :]


def _tables(text: Tokens, vocab_size: int) -> Iterator[_Table]:
    """The table of each order. Below the highest, an n-gram's count is of the distinct tokens that came before it."""
    keys, numbers, _ = _numbered(text.astype(np.int64))
    for length in range(1, min(ORDER, len(text))):
        longer_keys, longer_numbers, places = _numbered(numbers[:-1] * vocab_size + text[length:])
        suffixes = numbers[1:][places]
        yield _Table(keys=keys, counts=np.bincount(suffixes, minlength=len(keys)))
        keys = longer_keys
        numbers = longer_numbers
    yield _Table(keys=keys, counts=np.bincount(numbers))


def _numbered(keys: Numbers) -> tuple[Numbers, Numbers, Numbers]:
    """The distinct keys in ascending order, each key's number among them, and one place of each of them."""
    order, ascending = _sorted(keys)
    is_new = np.ones(len(keys), bool)
    is_new[1:] = ascending[1:] != ascending[:-1]
    firsts = np.flatnonzero(is_new)
    numbers = np.empty(len(keys), np.int64)
    numbers[order] = np.arange(len(firsts)).repeat(np.diff(firsts, append=len(keys)))
    return ascending[firsts], numbers, order[firsts]


def _sorted(keys: Numbers) -> tuple[Numbers, Numbers]:
    """The order that sorts the keys, and the keys in it. Where a key leaves room for its place, one sort gives both."""
    place_bits = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + place_bits >= 64:
        order = np.argsort(keys)
        return order, keys[order]
    packed = keys << place_bits
    packed |= np.arange(len(keys))
    packed.sort()  # several times quicker than argsort
    return packed & (2**place_bits - 1), packed >> place_bits


def _discounts(counts: Numbers) -> Probabilities:
    """What is taken from each count. It depends on how many n-grams have the counts 1, 2, 3 and 4."""
    how_many = np.bincount(np.minimum(counts, 5), minlength=6).clip(min=1)
    scale = how_many[1] / (how_many[1] + 2 * how_many[2])
    by_count = [0.0]
    for count in (1, 2, 3):
        estimate = count - (count + 1) * scale * how_many[count + 1] / how_many[count]
        by_count.append(max(estimate, LEAST_DISCOUNT))
    return np.array(by_count)[np.minimum(counts, 3)]


def _sums(values: Numbers | Probabilities, first: Numbers, end: Numbers) -> Probabilities:
    """The sum of `values[first:end]`, for each pair of bounds."""
    running = np.concatenate([[0.0], np.cumsum(values)])
    return running[end] - running[first]


def _look_up(keys: Numbers, wanted: Numbers) -> Numbers:
    """The place of each wanted key, or UNSEEN."""
    places = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
    return np.where(keys[places] == wanted, places, UNSEEN)


def _seen_before(numbers: Numbers) -> Numbers:
    """For each element, how many equal ones come before it."""
    order = np.argsort(numbers, kind="stable")
    ascending = numbers[order]
    seen = np.empty(len(numbers), np.int64)
    seen[order] = np.arange(len(numbers)) - np.searchsorted(ascending, ascending)
    return seen
