import random
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nightloop.training.decoding.sampling import (
    END,
    FORBIDDEN,
    NOT_FINITE,
    START,
    Sampler,
    Sampling,
    copy_lengths,
    ranked_shares,
)

SAMPLINGS = st.builds(
    Sampling,
    temperature=st.sampled_from([0, 1e-3, 0.8, 100]),
    top_k=st.sampled_from([0, 1, 3, 40, 999]),
    top_p=st.sampled_from([0, 0.5, 0.92, 1]),
    repetition_penalty=st.sampled_from([0.5, 1, 1.08, 3]),
    seed=st.integers(-99, 99),
    max_tokens=st.just(30),
)


def any_of(vocab_size):
    return np.full((START + 1, vocab_size), START, np.uint8)


def drawn(sampler):
    sampler.draw()
    return sampler.take()


def sampler_in(build, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NIGHTLOOP_KERNELS", build)
        return Sampler(*arguments)


@given(SAMPLINGS, st.sampled_from([5, 37, 300]), st.sampled_from([8, 64]), st.booleans())
def test_the_kernel_draws_what_torch_does(sampling, vocab_size, context, recalls):
    torch.manual_seed(sampling.seed)
    logits = torch.empty(vocab_size)
    transitions = np.random.default_rng(vocab_size).choice(np.uint8([FORBIDDEN, 2, 3, 4]), (5, vocab_size))
    transitions[:, 0] = START
    transitions[4, -1] = END
    arguments = (sampling, logits, [1, 2, 1] * 4, context, recalls, transitions)
    samplers = [sampler_in(build, *arguments) for build in ("", "off")]
    state = START
    for _ in range(sampling.max_tokens):
        logits.normal_()
        logits[:2] += 3  # so that the text repeats itself
        [fast], [plain] = map(drawn, samplers)
        assert fast == plain
        state = transitions[state, fast]
        assert state != FORBIDDEN
        if state == END:
            break
    assert list(map(drawn, samplers)) == [[], []]


def test_tokens_are_drawn_as_often_as_their_shares_say():
    logits = torch.tensor([0.1, 0.5, 0.15, 0.25]).log()
    sampling = Sampling(temperature=1, top_p=0.8, repetition_penalty=1, seed=0, max_tokens=9000)
    sampler = Sampler(sampling, logits, [0], 8, recalls=True, transitions=any_of(4))
    counts = Counter(token for _ in range(9000) for token in drawn(sampler))
    assert counts == pytest.approx({1: 5000, 3: 2500, 2: 1500}, abs=150)


@pytest.mark.parametrize("build", ["", "off"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_end_the_text(build, value):
    sampler = sampler_in(build, Sampling(), torch.tensor([0, value, 1]), [0], 8, False, any_of(3))
    assert [drawn(sampler), drawn(sampler)] == [[NOT_FINITE], []]


@given(st.text("abc", max_size=20))
def test_copy_lengths_against_a_search_of_the_text(text):
    expected = {}
    for token in "abc":
        for length in range(1, len(text)):
            if text[-length:] + token in text:
                expected[token] = length
    assert copy_lengths(text) == expected


def test_a_token_that_is_sure_to_be_copied_yields_once_the_copy_is_long():
    logits = torch.tensor([0.99, 0.01]).log()
    phrase = random.Random(0).sample(range(2, 99), 40)

    def share(copied):
        written = [*phrase, 0, *phrase[-copied:]]
        padded = torch.cat([logits, torch.full((97,), -99)])
        tokens, shares = ranked_shares(padded, written, Sampling(), written)
        return shares[tokens == 0].sum()

    assert (share(3), share(40) < 0.5) == (1, True)
