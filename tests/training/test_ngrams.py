import tracemalloc
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightloop.training.data import baselines, ngrams
from nightloop.training.data.corpus import WindowShape

VOCABULARY = 5
# The last token is never in the text, so that windows hold something unseen.
texts = st.lists(st.integers(0, VOCABULARY - 2), min_size=5, max_size=200)
windows = st.lists(st.integers(0, VOCABULARY - 1), min_size=1, max_size=30)
quick = settings(max_examples=60, deadline=None, derandomize=True)


def both(text, rows, scored):
    rows = np.array(rows)
    alone = ngrams.kneser_ney(np.array(text, np.uint16), rows, scored, VOCABULARY)
    return alone, np.array([ngrams.with_cache(own, row) for own, row in zip(alone, rows, strict=True)])


def textbook(text, context, token):
    """Chen and Goodman's recursion, with dictionaries."""
    if context is None:
        return 1 / VOCABULARY
    lower = textbook(text, context[1:] if context else None, token)
    order = len(context) + 1
    if order == 5:
        counts = Counter(tuple(text[start : start + 5]) for start in range(len(text) - 4))
    else:
        longer = {tuple(text[start : start + order + 1]) for start in range(len(text) - order)}
        counts = Counter(gram[1:] for gram in longer)
    n = {count: max(1, list(counts.values()).count(count)) for count in (1, 2, 3, 4)}
    y = n[1] / (n[1] + 2 * n[2])
    discount = {0: 0} | {k: max(0.1, k - (k + 1) * y * n[k + 1] / n[k]) for k in (1, 2, 3)}
    followers = [counts[(*context, other)] for other in range(VOCABULARY)]
    if not sum(followers):
        return lower
    left_over = sum(discount[min(count, 3)] for count in followers)
    return (followers[token] - discount[min(followers[token], 3)] + left_over * lower) / sum(followers)


@quick
@given(texts, windows)
def test_both_equal_plain_counting(text, window):
    [alone], [cached] = both(text, [window], scored=len(window))
    for at, token in enumerate(window):
        expected = textbook(text, tuple(window[max(0, at - 4) : at]), token)
        assert alone[at] == pytest.approx(expected)
        for length, prior in enumerate(ngrams.CACHE_PRIORS[: at + 1]):
            context = window[at - length : at]
            followers = [window[end] for end in range(length, at) if window[end - length : end] == context]
            expected = (followers.count(token) + prior * expected) / (len(followers) + prior)
        assert cached[at] == pytest.approx(expected)


@quick
@given(texts, windows)
def test_each_is_a_distribution_over_the_next_token(text, window):
    for probabilities in both(text, [[*window, token] for token in range(VOCABULARY)], scored=1):
        assert probabilities.min() > 0
        assert probabilities.sum() == pytest.approx(1)


@quick
@given(texts, windows, windows)
def test_later_tokens_change_nothing(text, window, later):
    longer = both(text, [window + later], scored=len(window + later))
    for short, long in zip(both(text, [window], scored=len(window)), longer, strict=True):
        assert long[:, : len(window)] == pytest.approx(short)


def test_a_long_text_is_sampled_from_end_to_end_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(baselines, "NGRAM_TOKENS", 2**12)
    monkeypatch.setattr(baselines, "CHUNK_TOKENS", 2**12)
    text = np.repeat(np.arange(8, dtype=np.uint16), 2**18)
    corpus = SimpleNamespace(
        vocab_size=8,
        tokens=lambda split: text,
        count=lambda split: len(text),
        scored_windows=lambda split, shape: np.full((1, 16), 7),
        bits_per_byte=lambda nats, targets: nats / len(targets),
    )
    tracemalloc.start()
    scores = baselines.count_baselines(corpus, WindowShape(8, 8, 8))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert scores["ngram"] < 0.01  # it has seen the text's last eighth
    assert peak < text.nbytes / 4


@pytest.mark.parametrize("bits", [3, 55, 56, 57, 62])
def test_keys_are_numbered_as_numpy_does_whether_or_not_they_leave_room_for_their_places(bits):
    keys = 2**bits - 1 - np.random.default_rng(bits).choice([0, 1, 5, 2 ** (bits - 1)], 100)
    distinct, numbers, places = ngrams._numbered(keys)
    expected, inverse = np.unique(keys, return_inverse=True)
    assert distinct.tolist() == keys[places].tolist() == expected.tolist()
    assert numbers.tolist() == inverse.tolist()
