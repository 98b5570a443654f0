"""The words that say what a number is about, and so whether it is the metric."""

import re

from nightloop.runs.capped_log import ESCAPES

CONTEXT_CHARACTERS = 120
"""Only so much of a line before the name is looked at, which keeps the time linear in a long line."""
MOST_SUGGESTIONS = 3
_ADJACENT_CHARACTERS = 32

STEP = re.compile(r"(?i:(?<![a-z])(?:epoch|(?:time)?step|iter(?:ation)?|update|round|batch)s?(?![\w/-]))")
"""A column or key that counts progress, so that a later record replaces an earlier one."""
GROUP = re.compile(r"(?i:(?:class|label|category|name|fold|split|phase|task|dataset|model|seed)(?:es|s|_id)?)")
"""A column or key that tells records of one moment apart."""
TOTAL = re.compile(r"(?i:all|total|overall|mean|average|avg)")

HELD_OUT = r"val|valid|validation|test|testing|eval|evaluation|dev"
_MAKES_ANOTHER_NAME = (
    r"best(?: so far)?|lowest|highest|(?<![0-9] )min|minimum|max|maximum"  # but `3 min` is a time
    r"|previous|prev|initial|baseline|before training|target|ema|std|aux"
)
_TRAINING = r"(?<!after )(?:train|training|training's)"
QUALIFIER = rf"(?i:{_MAKES_ANOTHER_NAME}|{_TRAINING}|{HELD_OUT}|mean|average|avg|peak|total)"
"""A word that tells one metric from another of the same name."""
# A word after `=` is a setting's value, as in `pooling=max val_loss=0.3`.
_ANOTHER_NAME = re.compile(rf"(?i)(?<![\w=])(?:{_MAKES_ANOTHER_NAME})\s+(?:(?:{HELD_OUT}) +)?$")
_TRAINING_NAME = re.compile(rf"(?i)(?<![\w=]){_TRAINING}\s+(?:(?:mean|average|avg) +)?$")
_FAIRSEQ_TRAINING = re.compile(r"\| train(?:_inner)? \| epoch [0-9]{3}")
_SUBJECT = re.compile(rf"(?i)(?<![\w/.-])(?:(best(?! ?[:=]? ?[-0-9.]))|(train)|{HELD_OUT})(?![\w/-]|\.\w)")
_NAMES_A_SPLIT = re.compile(rf"(?i)(?<![a-z])(?:train|training|{HELD_OUT})(?![a-z])")


class Context:
    """Judges the words that stand before a metric's name."""

    def __init__(self, name: str) -> None:
        # No word about training can make `val_loss` the loss of the training split.
        self._may_be_training = not _NAMES_A_SPLIT.search(name)

    def makes_another_name(self, before: str) -> bool:
        """Whether they are part of the name, as in `best val_loss` and `train loss`."""
        adjacent = before[-_ADJACENT_CHARACTERS:]
        if _ANOTHER_NAME.search(adjacent):
            return True
        return self._may_be_training and bool(_TRAINING_NAME.search(adjacent) or _FAIRSEQ_TRAINING.search(before))

    def is_aside(self, before: str) -> bool:
        """Whether their latest subject is the best epoch or the training split, as in `[train] step 3, loss`."""
        subjects = _SUBJECT.findall(before)
        if not subjects:
            return False
        best, train = subjects[-1]
        return bool(best or (train and self._may_be_training))


def words_before(line: str, position: int) -> str:
    return line[max(0, position - CONTEXT_CHARACTERS) : position]


def similar_names(name: str, text: str) -> list[str]:
    """The names in a text that the user may have meant: longer ones, and other spellings."""
    spelling = r"[\W_]?".join(map(re.escape, re.findall(r"[^\W_]+", name) or [name]))
    qualifier = rf"(?:(?:{_MAKES_ANOTHER_NAME}|{_TRAINING}) )?"
    similar = re.compile(rf"(?i)(?<![\w/@-]){qualifier}[\w/@-]{{0,30}}{spelling}[\w/@-]{{0,30}}(?:\(\w\))?")
    latest_first = dict.fromkeys(reversed(similar.findall(ESCAPES.sub("", text))))
    return [found for found in latest_first if found != name][:MOST_SUGGESTIONS]
