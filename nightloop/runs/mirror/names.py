"""The names that the mirror gives to tags and metrics, and the spelling that MLflow needs of any other."""

import re
from collections.abc import Collection, Mapping
from enum import StrEnum
from functools import lru_cache

from nightloop.runs.ledger.history import History

SCORE = "score"
STARVED_SCORE = "starved_score"
"""Kept apart from `score`, so that sorting by that never puts a starved trial first."""
MEAN = "mean"
UNRANKED_MEAN = "unranked_mean"
"""Kept apart from `mean`, for the same reason."""

KIND_TAG = "kind"
STANDING_TAG = "standing"
MISSING_TAG = "missing"
"""Lists the parts that a run still lacks."""
ORDER_TAG = "nightloop.order"
"""Sorts the candidates as the leaderboard does."""
FORMAT_TAG = "nightloop.format"
FORMAT = "2"
"""A run with an earlier format, or with none, is given what it lacks."""
FIRST_POINT_TAG = "nightloop.first_point"
"""Tells whether the curve of a running trial is still the one that its run began with."""
SCRIPT_RUN_TAG = "nightloop.script_run"
"""The id that a program's own run had in the program's store."""
WITHDRAWN_TAG = "nightloop.withdrawn"
"""Tells a run that the mirror has deleted from one that the user has."""

LONGEST_KEY = 240
"""A little under the 250 characters that MLflow takes."""
LONGEST_VALUE = 6000
"""MLflow takes no more characters in a parameter."""


class Kind(StrEnum):
    """What a run stands for. It is the value of the tag `kind`."""

    CANDIDATE = "candidate"
    TRIAL = "trial"
    SCRIPT = "script"
    """A run that a trial's program made by itself."""


@lru_cache(4096)
def legal_key(name: str) -> str:
    """The name as a key that MLflow accepts. It allows few signs, and reads a key as a path."""
    plain = re.sub(r"[^\w./ -]", "_", name)
    parts = [part.strip(".") for part in plain.split("/")]
    key = "/".join(part for part in parts if part)
    return key[:LONGEST_KEY] or "_"


def free_keys(names: Collection[str], taken: Collection[str]) -> dict[str, str]:
    """Give each name a legal key of its own. One that is taken gets a `_` after it."""
    used = set(taken)
    keys = {}
    for name in names:
        key = legal_key(name)
        while key in used:
            key += "_"
        used.add(key)
        keys[name] = key
    return keys


def as_text(value: object) -> str:
    """A value as MLflow can store it. An undecodable file name, for one, is no valid text."""
    return str(value)[:LONGEST_VALUE].encode(errors="replace").decode()


def as_tags(values: Mapping[str, object]) -> dict[str, str | None]:
    """Tags as text. An empty one becomes None, which says that the run is not to have it."""
    return {key: None if value in (None, "") else as_text(value) for key, value in values.items()}


def key_at_rung(key: str, history: History, budget: float | None) -> str:
    """The key as it is at the final budget, and as `score_at_15s` below it, so that rungs are never sorted together."""
    if budget is None or history.is_final(budget):
        return key
    return at_rung(key, history, budget)


def at_rung(key: str, history: History, budget: float) -> str:
    words = history.describe_budget(budget)
    return f"{key}_at_{words.replace(',', '').replace(' ', '_')}"
