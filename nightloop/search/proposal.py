"""What every proposer is given, and what it returns."""

import math
import random
from collections.abc import Callable
from dataclasses import KW_ONLY, asdict, dataclass, field
from itertools import count
from typing import Any

from nightloop.config.loop_yaml import Config
from nightloop.config.recipe import Params, Value
from nightloop.config.space import same_value, within
from nightloop.models.canonical import canonical
from nightloop.models.naming import inherited_name
from nightloop.models.setting import Setting
from nightloop.models.size import size
from nightloop.runs.code.store import Code
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.metadata import ProposerState
from nightloop.runs.ledger.records import Candidate, Trial, Verdict
from nightloop.search.design import Design
from nightloop.search.walk.moves import Moves
from nightloop.search.walk.wording import setting_edit


@dataclass(kw_only=True)
class Cache:
    """What the proposers keep for their next turns, if there are many workers. A kill may lose it."""

    offers: list[Any] = field(default_factory=list)
    """What is left of the last round of offers, the best last."""
    beliefs: list[Candidate] = field(default_factory=list)
    """The candidates in the order in which the surrogate last put them."""
    beliefs_date: int | None = None
    """How many trials had finished then."""


@dataclass(frozen=True, kw_only=True)
class Situation:
    """All that a proposer may know. It reads everything, and writes only to `state_updates` and `cache`."""

    config: Config
    starts: list[tuple[str, Design]]
    """The start candidates, each with its name."""
    moves: Moves
    history: History
    state: ProposerState
    """What the proposers have had stored at earlier turns."""
    state_updates: ProposerState = field(default_factory=lambda: ProposerState())
    """The entries of `state` that change at this turn. They are stored in the same transaction as its trial."""
    cache: Cache = field(default_factory=Cache)
    horizon: float = math.inf
    """How many trials the search is expected to have at its end."""
    seconds_left: float = math.inf
    """The time that is still to be shared out, summed over the workers. Running and queued trials have had theirs."""
    longest_seconds: float = math.inf
    """How long a trial that is proposed now may take, and still end within the limit."""
    overhead_seconds: float = 0.0
    """What a trial takes beyond its training, as measured so far."""
    seconds_per_unit: float = 1.0
    """How long a second or a token of budget takes, as measured so far."""
    workers: int = 1
    resumed_at: int = 0
    """How many trials had finished when this run began."""
    agent_is_active: bool = False
    """Whether an agent is at work, and may submit at any moment."""
    memo: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)
    """What has been worked out at this turn, so that the verdicts and the proposer need not both do it."""

    @property
    def start_ids(self) -> list[str]:
        return [design.id for _, design in self.starts]

    def seconds_for(self, budget: float) -> float:
        """For how long a trial of that budget is expected to keep a worker."""
        return self.overhead_seconds + self.seconds_per_unit * budget

    def within_space(self, wanted: Params) -> dict[str, Value]:
        """The point of the search space that is nearest to `wanted`."""
        return within(self.config.space, wanted, self.config.usual_params)

    def rng(self, *labels: str | int) -> random.Random:
        """A generator that depends only on the search's seed and the labels, so that a resumed search draws the same.

        The labels are plain strings and numbers. Changing one changes the draws of every search that is resumed.
        """
        return random.Random(repr((self.config.search.seed, *labels)))


@dataclass(frozen=True)
class Proposal:
    """A request for one trial."""

    candidate: Candidate
    proposer: str
    """The name of the proposer that asks for it, or else its `Role`."""
    _: KW_ONLY
    seed: int | None = None
    """By default the search's own for a candidate's first trial at a rung, and later the first that it has not met."""
    budget: float | None = None
    """Its rung, in seconds or tokens. By default it is the final budget."""
    verdict: Verdict | None = None
    """The open verdict as it stands with this trial, if the trial changes it."""

    def to_trial(self, situation: Situation) -> Trial:
        """The queued trial that it asks for, with the history's next number."""
        budget = self.budget or situation.config.budget.final_rung
        return Trial(
            id=len(situation.history.trials) + 1,
            candidate=self.candidate.id,
            seed=self._seed_at(situation, budget),
            proposer=str(self.proposer),
            budget=budget,
        )

    def _seed_at(self, situation: Situation, budget: float | None) -> int:
        if self.seed is not None:
            return self.seed
        if situation.history.at(budget).final_trials(self.candidate.id):
            return unused_seed(situation, self.candidate.id)
        return situation.config.search.seed


Proposer = Callable[[Situation], Proposal | None]
"""A function that chooses the next trial. None means that it has nothing to try until another trial finishes."""


def unused_seed(situation: Situation, *candidates: str) -> int:
    """The first seed that none of the candidates has met, at any rung.

    So every candidate meets the same seeds in the same order, and none gets easier batches.
    """
    used: set[int] = set()
    for candidate in candidates:
        used.update(trial.seed for trial in situation.history.trials_of(candidate))
    return next(seed for seed in count(situation.config.search.seed) if seed not in used)


def proposal_of(
    situation: Situation, design: Design, proposer: str, origin: Candidate | str, edit: str = ""
) -> Proposal:
    """The proposal to try a design, as a new candidate unless it is one already.

    `origin` is its parent or, for a start candidate, its name. `edit` says in words what was changed from the parent.
    """
    history = situation.history
    if design.id in history.candidates:
        candidate = history.candidates[design.id]
    elif isinstance(origin, str):
        candidate = candidate_of(situation.config, design, unused_name(history, origin), proposer)
    else:
        start_name = origin.name.rpartition("~")[0] or origin.name
        parents_setting = situation.moves.design(origin).setting
        if isinstance(parents_setting, Setting) and isinstance(design.setting, Setting):
            start_name = inherited_name(start_name, parents_setting, design.setting)
        name = _numbered(history, start_name)
        candidate = candidate_of(situation.config, design, name, proposer, parent=origin, edit=edit)
    return Proposal(candidate, proposer)


def unused_name(history: History, name: str) -> str:
    """The name itself or, if a candidate has it already, the name with the next trial's number."""
    if any(candidate.name == name for candidate in history.candidates.values()):
        return _numbered(history, name)
    return name


def _numbered(history: History, name: str) -> str:
    """The name with the next trial's number, as in `llama~17`."""
    return f"{name}~{len(history.trials) + 1}"


def candidate_of(
    config: Config, design: Design, name: str, proposer: str, parent: Candidate | None = None, edit: str = ""
) -> Candidate:
    """The record that the ledger keeps of a design."""
    if isinstance(design.setting, Code):
        setting = asdict(design.setting)
        model_size = 0  # only a trial can tell the size of code
        if parent and parent.setting_id == design.setting.id:
            model_size = parent.parameters
    else:
        setting = canonical(design.setting)
        model_size = size(design.setting, config.lm.context).parameters
    return Candidate(
        id=design.id,
        name=name,
        setting_id=design.setting.id,
        setting=setting,
        params=design.params,
        parameters=model_size,
        proposer=str(proposer),
        parent=parent.id if parent else None,
        edit=edit,
    )


def design_edit(parent: Design, design: Design) -> str:
    """All in which a design differs from its parent, as in `d_model 96 -> 64; lr 0.01, batch 4`."""
    edits = []
    if isinstance(parent.setting, Setting) and isinstance(design.setting, Setting):
        edits += setting_edit(parent.setting, design.setting)
    edits.append(recipe_edit(parent, design.params))
    return "; ".join(filter(None, edits))


def recipe_edit(parent: Candidate | Design, params: Params) -> str:
    """The parameters that differ from the parent's, as in `lr 0.01, batch 4`."""
    changes = []
    for name, value in params.items():
        if name not in parent.params or not same_value(value, parent.params[name]):
            changes.append(f"{name.removeprefix('train.')} {value}")
    return ", ".join(changes)
