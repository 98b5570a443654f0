"""What every proposer is given, and what it returns."""

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from nightloop.models.canonical import canonical
from nightloop.models.setting import Setting
from nightloop.models.size import size
from nightloop.runs.config import Config
from nightloop.runs.history import History
from nightloop.runs.recipe import Params
from nightloop.runs.records import Candidate, candidate_id


@dataclass(frozen=True)
class Situation:
    config: Config
    starts: list[tuple[str, Setting]]
    """`task.start`, with names."""
    history: History
    saved: Mapping[str, Any]
    """The latest of everything that proposals have saved."""

    def rng(self, *labels: object) -> random.Random:
        """Randomness depends only on the search's seed and the labels, so a resumed search draws the same."""
        return random.Random(repr((self.config.search.seed, *labels)))


@dataclass(frozen=True)
class Proposal:
    candidate: Candidate
    proposer: str
    save: Mapping[str, Any] = field(default_factory=dict)
    """JSON to store in the same transaction as the trial."""


Proposer = Callable[[Situation], Proposal | None]
"""None means that it has nothing to try until another trial finishes."""


def new_candidate(
    situation: Situation, setting: Setting, params: Params, proposer: str, origin: Candidate | str, edit: str = ""
) -> Candidate:
    """`origin` is the parent, or a start candidate's name. Descendants are named after it and their first trial."""
    history = situation.history
    if isinstance(origin, Candidate):
        stem, parent = history.lineage(origin)[0].name, origin.id
    else:
        stem, parent = origin, None
    plain = parent is None and all(known.name != stem for known in history.candidates.values())
    return Candidate(
        id=candidate_id(setting.id, params),
        name=stem if plain else f"{stem}~{len(history.trials) + 1}",
        setting_id=setting.id,
        setting=canonical(setting),
        params=params,
        parameters=size(setting, situation.config.task.context).parameters,
        proposer=proposer,
        parent=parent,
        edit=edit,
    )


def best_of_each_setting(history: History) -> list[Candidate]:
    best: dict[str, Candidate] = {}
    for candidate in history.ranked():
        best.setdefault(candidate.setting_id, candidate)
    return list(best.values())
