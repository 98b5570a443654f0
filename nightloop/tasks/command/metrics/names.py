"""Which names in a program's output seem to have a number. Whether they really do is for the reader to say."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from nightloop.tasks.command.metrics.cells import DELIMITED, at_wide_gaps, is_numeric, may_be_a_row
from nightloop.tasks.command.metrics.dicts import numbered_keys
from nightloop.tasks.command.metrics.readings import NUMBER, WRAPPER
from nightloop.tasks.command.metrics.words import QUALIFIER, STEP, words_before

MOST_WORDS = 4
"""More words than these before a number are a sentence, and not a name."""

_WORD = r"[^\W\d][\w/@.'-]{0,99}+(?:\([\w/%]{1,12}\))?"
_NAME = re.compile(rf"{_WORD}(?: {_WORD}){{0,{MOST_WORDS - 1}}}(?: \([\w/%]{{1,12}}\))?")
_MENTION = re.compile(
    rf"(?<![\w/\\@.-])(?P<word>{_WORD}(?: \([\w/%]{{1,12}}\))?)"
    rf"(?P<gap>[ \t]*+[:=][ \t]*+|[ \t]++)(?={WRAPPER}(?P<number>{NUMBER}))"
)
_OWN_WORDS = re.compile(r"(?:^|[,;|│\t\]]| - |  )\W*+(?:(?:INFO|DEBUG|WARNING) +)?((?:[^\W\d][\w']*+ ){1,3})$")
"""The words between a separator and a name's last word."""
_QUALIFIERS = re.compile(rf"(?<![\w=])((?:{QUALIFIER} ){{1,3}})$")
_FILLER = re.compile(r"(?i)from|to|of|is|are|was|at|in|on|by|for|with|than|after|and|or|took|about|now")
_COUNTS_BATCHES = re.compile(r" ?\[ *+[0-9]++/")
"""After an epoch's number, as in `Train: 3 [ 10/40]`."""
_COMPOUND = re.compile(r"[_/@]")
_CALL = re.compile(r"\w\((?:[^()=]{0,80}, )?\w++=[^)]*+")
"""The arguments in `Linear(in_features=784)` or `Namespace(lr=0.1)`, which are settings."""


def names_in_line(line: str, score_name: str) -> list[str]:
    """The keys of its dicts, and the names that stand before a number in its other text."""
    keys, outside = numbered_keys(line)
    text = _CALL.sub("", outside)
    is_a_report = score_name in text or bool(STEP.search(text))
    mentions = (mention for mention in _MENTION.finditer(text) if _ties_a_number(mention, is_a_report))
    return [*keys, *map(_whole_name, mentions)]


def names_in_tables(lines: Sequence[str]) -> Iterator[str]:
    """The names at the head of a row of numbers, and the headings above one."""
    rows = [line for line in lines if may_be_a_row(line) and any(map(str.isalnum, line))]
    for split in (*DELIMITED, at_wide_gaps):
        for above, cells in pairwise([[], *map(split, rows)]):
            filled = [cell for cell in cells if cell]
            if len(filled) == 2 and is_numeric(filled[1]):
                yield from filter(_NAME.fullmatch, filled[:1])
            if len(above) == len(cells) > 1 and any(map(is_numeric, cells)) and not any(map(is_numeric, above)):
                yield from filter(_NAME.fullmatch, above)


def _ties_a_number(mention: re.Match[str], is_a_report: bool) -> bool:
    gap = mention["gap"]
    is_whole = mention["number"].isdigit()
    if gap == ":":
        return is_a_report or not is_whole  # `cuda:0` and `train.py:12` are places
    if _COUNTS_BATCHES.match(mention.string, mention.end("number")):
        return False
    if gap.strip() or _COMPOUND.search(mention["word"]):
        return True
    # Only spaces tie them, as they do in `Loaded 500 rows`.
    ends_the_line = mention.end("number") == len(mention.string.rstrip())
    return not is_whole and not _FILLER.fullmatch(mention["word"]) and (is_a_report or ends_the_line)


def _whole_name(mention: re.Match[str]) -> str:
    """Its last word, with the words before it that belong to it."""
    word = mention["word"]
    before = words_before(mention.string, mention.start())
    stands_alone = mention["gap"] == "=" or _COMPOUND.search(word)
    own_words = None if stands_alone else _OWN_WORDS.search(before)
    found = own_words or _QUALIFIERS.search(before)
    return found[1] + word if found else word
