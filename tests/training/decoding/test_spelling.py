from hypothesis import given
from hypothesis import strategies as st

from nightloop.training.data.tokenizer import train_codec
from nightloop.training.decoding.sampling import END, FORBIDDEN, START
from nightloop.training.decoding.spelling import Speller, utf8_transitions

CODEC = train_codec(["é你好, 世界 😀😁 한국어 हिन्दी"] * 9, vocab_size=290, chat=True)
ENDINGS = [first + b"\x80" * more for first in (b"", b"\x80", b"\xa0") for more in range(3)]
"""If any bytes can complete a character, one of these can."""


def is_text(content):
    return content.decode(errors="ignore").encode() == content


@given(st.randoms(use_true_random=True))
def test_exactly_those_tokens_may_follow_that_some_text_goes_on_with(rng):
    transitions = utf8_transitions(CODEC)
    speller = Speller(CODEC)
    state, content, text = START, b"", ""
    for _ in range(8):
        fitting = [
            token
            for token, piece in enumerate(CODEC.pieces)
            if piece and any(is_text(content + piece + ending) for ending in ENDINGS)
        ]
        assert [token for token, after in enumerate(transitions[state]) if after not in (FORBIDDEN, END)] == fitting
        assert transitions[state, CODEC.marks["end"]] == (END if is_text(content) else FORBIDDEN)
        token = rng.choice([token for token in fitting if CODEC.pieces[token] >= b"\x7f"])
        state = transitions[state, token]
        content += CODEC.pieces[token]
        text += speller.spell(token)
        assert text == content.decode(errors="ignore")
