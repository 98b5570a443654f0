"""A candidate's parent, and its difference from it, in words.

It is read from the two records. The edit that the ledger stores lacks the old values, and may be only a sender's note.
"""

import json
import re
from functools import lru_cache

from nightloop.config.recipe import PREFIX, Params
from nightloop.config.space import same_value
from nightloop.models.parse import parse
from nightloop.models.setting import Setting
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Candidate, Role
from nightloop.search.walk.wording import setting_edit

SETTINGS_CACHED = 128
_DONOR = re.compile(r" \(as in [^()]+\)$")


def describe_edit(history: History, candidate: Candidate, score_difference: str = "") -> str:
    """As in `from llama~3 (-0.021): d_model 96 -> 64; lr 0.01 -> 0.02`. A start candidate has no edit."""
    parent = history.candidates.get(candidate.parent or "")
    if parent is None:
        return candidate.edit
    origin = f"from {parent.name}"
    if score_difference:
        origin += f" ({score_difference})"
    edit = f"{origin}: {describe_changes(history, parent, candidate)}"
    if candidate.proposer == Role.SUBMIT:
        note = note_of(history, candidate)
        return f"{edit} ({note})" if note else edit
    donor = _DONOR.search(candidate.edit)
    return edit + donor[0] if donor else edit


def describe_changes(history: History, before: Candidate, after: Candidate) -> str:
    """All in which one candidate differs from another, with the old and the new value of each."""
    changes = []
    if before.setting_id != after.setting_id:
        changes += _design_changes(before, after)
    prefix = PREFIX if history.traits.edits_settings else ""
    changes += _parameter_changes(before.params, after.params, prefix)
    return "; ".join(changes) or "no change"


def kept_params(history: History, candidate: Candidate) -> Params:
    """The parameters that a candidate's edit does not name. Those of a start candidate are all."""
    parent = history.candidates.get(candidate.parent or "")
    if parent is None:
        return candidate.params
    return {name: value for name, value in candidate.params.items() if _is_kept(name, parent.params, candidate.params)}


def _is_kept(name: str, before: Params, after: Params) -> bool:
    return name in before and name in after and same_value(before[name], after[name])


def _design_changes(before: Candidate, after: Candidate) -> list[str]:
    if after.code:
        return ["edited code" if before.code else "a model file"]
    if before.code:
        return ["a setting in place of its model file"]
    return setting_edit(_parsed(json.dumps(before.setting)), _parsed(json.dumps(after.setting)))


@lru_cache(maxsize=SETTINGS_CACHED)
def _parsed(setting: str) -> Setting:
    """A list of trials names the same few parents again and again."""
    return parse(json.loads(setting))


def _parameter_changes(before: Params, after: Params, prefix: str) -> list[str]:
    return [
        f"{name.removeprefix(prefix)} {before.get(name, 'unset')} -> {after.get(name, 'unset')}"
        for name in {**before, **after}
        if not _is_kept(name, before, after)
    ]


def note_of(history: History, candidate: Candidate) -> str:
    """What the sender of a submission said of it."""
    if candidate.proposer != Role.SUBMIT:
        return ""
    notes = (submission.note for submission in history.submissions if submission.candidate.id == candidate.id)
    return next(notes, candidate.edit)
