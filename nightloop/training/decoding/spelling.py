"""Keeps a text in whole characters: which tokens may follow, and what they spell."""

import codecs

import numpy as np
from numpy.typing import NDArray

from nightloop.training.data.tokenizer import Codec
from nightloop.training.decoding.sampling import END, FORBIDDEN, START

LACKING = {1: b"\xc2", 2: b"\xe1", 3: b"\xf1"}
"""A character's beginning that lacks so many bytes, each of which may be any that continues one."""
RESTRICTING = (b"\xe0", b"\xed", b"\xf0", b"\xf4")
"""The first bytes that only some second bytes may follow."""
STATES = {pending: state for state, pending in enumerate((b"", *LACKING.values(), *RESTRICTING), START)}
_transitions_by_codec: dict[str, NDArray[np.uint8]] = {}


class Speller:
    """Turns one text's tokens into whole characters."""

    def __init__(self, codec: Codec) -> None:
        self._pieces = codec.pieces
        self._pending = b""  # the first bytes of a character

    def spell(self, token: int) -> str:
        """Give the characters that a token completes."""
        text, self._pending = _split(self._pending + self._pieces[token]) or ("", b"")
        return text


def utf8_transitions(codec: Codec) -> NDArray[np.uint8]:
    """Give a sampler's transitions that keep a text valid UTF-8, and end it at a mark.

    A small model would often choose a token that breaks a character.
    """
    if codec.id not in _transitions_by_codec:
        transitions = np.full((START + len(STATES), codec.vocab_size), FORBIDDEN, np.uint8)
        whole, fragments = codec.by_wholeness
        transitions[START, whole] = START
        transitions[START, list(codec.marks.values())] = END
        for pending, state in STATES.items():
            for token, piece in fragments.items():
                if parts := _split(pending + piece):
                    transitions[state, token] = _state_of(parts[1])
            if not transitions[state].any():  # no token completes the character, so it is dropped
                transitions[state] = transitions[START].clip(max=START)
        _transitions_by_codec[codec.id] = transitions
    return _transitions_by_codec[codec.id]


def _state_of(pending: bytes) -> int:
    """Give the state of a text that ends in these first bytes of a character."""
    if pending in STATES:
        return STATES[pending]
    missing = _character_length(pending[0]) - len(pending)
    return STATES[LACKING[missing]]


def _character_length(first_byte: int) -> int:
    if first_byte < 0xE0:
        return 2
    return 3 if first_byte < 0xF0 else 4


def _split(content: bytes) -> tuple[str, bytes] | None:
    """Give the whole characters and the start of the next, or None if no text begins so."""
    try:
        text, used = codecs.utf_8_decode(content)
    except UnicodeDecodeError:
        return None
    rest = content[used:]
    begins_surrogate = rest[:1] == b"\xed" and rest[1:] >= b"\xa0"
    if begins_surrogate:  # the decoder lets this pass, though nothing could complete it
        return None
    return text, rest
