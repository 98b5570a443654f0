"""The records that a search consists of. Their field names are stored in the ledger, so they never change."""

import hashlib
import json
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from nightloop.config.constraints import MEMORY_ENTRIES
from nightloop.config.objective import Objective
from nightloop.config.recipe import Params, identifying
from nightloop.runs.code.store import Code

ID_DIGITS = 12
FRESH_SEEDS = 3
"""A champion is measured on at least this many seeds that did not select it. Only then can it reach the target."""
ENGINE_DIED = "the engine died while it ran"
"""Begins the reason of a trial that was running at too many crashes."""
FOUL = "foul play: "
"""Begins the reason of a trial that voids every score of its candidate."""


class State(StrEnum):
    """How far a trial has got.

    A rejected one was refused: for its size before it ran, or for foul play. A pruned one was stopped early, because
    its curve was hopeless.
    """

    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    REJECTED = "rejected"
    PRUNED = "pruned"

    @property
    def finished(self) -> bool:
        return self not in (State.QUEUED, State.RUNNING)


def candidate_id(setting_id: str, params: Params) -> str:
    """A candidate's id, which is a hash of what it trains and its parameters."""
    text = json.dumps([setting_id, identifying(params)], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:ID_DIGITS]


@dataclass(frozen=True)
class Candidate:
    """What is compared: a setting or some code, with its parameters."""

    id: str
    name: str
    setting_id: str
    """The id of its setting, or of its code."""
    setting: dict[str, Any]
    """The setting in its canonical spelling, or the fields of its `Code`."""
    params: Params
    """Its hyperparameters: the recipe, or the values of a command's `space`."""
    parameters: int
    """The size of its model, or 0 if that is not known."""
    proposer: str
    parent: str | None
    """The id of the candidate that it was made from."""
    edit: str
    """What was changed from the parent, in words."""

    @property
    def code(self) -> Code | None:
        """Its code, if it is a model file or a snapshot of a project."""
        return Code(**self.setting) if "snapshot" in self.setting else None


class Point(NamedTuple):
    """One point of a loss curve: the mean training loss, in nats per token, since the point before.

    For a command it is a value of the metric, and `tokens` counts those that came before.
    """

    tokens: int
    seconds: float
    loss: float


@dataclass(frozen=True)
class Trial:
    """One candidate on one seed, at one budget."""

    id: int
    candidate: str
    seed: int
    proposer: str
    """The name of the proposer that asked for it, or else its `Role`."""
    state: State = State.QUEUED
    score: float | None = None
    reason: str | None = None
    """Why it has no score, or why its score does not count."""
    tokens: int = 0
    seconds: float = 0.0
    machine_faults: int = 0
    """How many attempts were lost through no fault of the candidate."""
    at_fault: bool = False
    """Whether the candidate itself is why there is no score."""
    hardware: dict[str, Any] = field(default_factory=dict)
    started: float | None = None
    ended: float | None = None
    starved: bool = False
    """Whether the machine took time from its last attempt. Such a score is shown, but decides nothing."""
    inputs: int = 0
    """The version of the data and the libraries that it ran on. The search began with version 0."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The numbers that it reported beside its score. All are finite."""
    estimate: float | None = None
    """If it was pruned, the score that it was heading for. That guides the proposers, and is never ranked."""
    curve_source: str = ""
    """Where a command's curve was read. Only curves from the same place count their steps alike."""
    budget: float | None = None
    """Its rung, in the seconds or the tokens that the search counts. It is None if the search sets no budget."""

    def measures(self, objective: Objective) -> dict[str, float]:
        """Every number that a constraint may name: its metrics, its score, its seconds and a model's speed."""
        measures = {"seconds": self.seconds}
        if self.tokens_per_second:
            measures["tokens_per_second"] = self.tokens_per_second
        if self.score is not None:
            measures[objective.metric] = self.score
        measures |= self.metrics
        if MEMORY_ENTRIES in measures and objective.bounds_the_memory:
            measures["parameters"] += measures[MEMORY_ENTRIES]
        return measures

    @property
    def pruned(self) -> bool:
        return self.state is State.PRUNED

    @property
    def sound(self) -> bool:
        """Whether it has a score that counts."""
        return self.score is not None and not self.starved

    @property
    def spoiled(self) -> bool:
        """Whether the machine lost or starved it, so that it says nothing of its candidate."""
        return self.state.finished and not (self.sound or self.at_fault or self.pruned)

    @property
    def foul(self) -> bool:
        """Whether it showed foul play, which disqualifies its candidate."""
        return self.state is State.REJECTED and (self.reason or "").startswith(FOUL)

    @property
    def tokens_per_second(self) -> float | None:
        return self.tokens / self.seconds if self.seconds else None


class Role(StrEnum):
    """Why a trial runs, if no search strategy proposed it. It is stored as the trial's `proposer`."""

    START = "start"
    """The first trial of a start candidate."""
    SUBMIT = "submit"
    """The first trial of a submission."""
    SCREEN = "screen"
    """A rerun of a challenger alone, to see whether it deserves a verdict."""
    VERDICT = "verdict"
    """One side of a verdict's pair of trials."""
    MEASURE = "measure"
    """A rerun of the champion alone."""
    MOVED = "moved"
    """A rerun after the hardware or the inputs have changed."""
    RETRY = "retry"
    """Another try for a candidate all of whose trials were spoiled."""
    CONTROL = "control"
    """A trial of the champion that shows whether the machine works."""
    COMPARE = "compare"
    """A trial of `nightloop compare`."""


CONFIRMING = (Role.SCREEN, Role.VERDICT, Role.MEASURE)
"""The roles of the reruns that confirm a result."""


class Ruling(StrEnum):
    """What a verdict says of its challenger."""

    OPEN = "open"
    """Its trials are still being run."""
    FIRST = "first"
    """It becomes champion because there is none."""
    BETTER = "better"
    WORSE = "worse"
    TIE = "tie"
    FAILED = "failed"
    REJECTED = "rejected"

    @property
    def crowns(self) -> bool:
        """Whether it makes the challenger champion."""
        return self in (Ruling.FIRST, Ruling.BETTER)


@dataclass(frozen=True)
class Verdict:
    """A challenger against the champion. One is open at a time, and a closed one never changes."""

    id: int
    challenger: str
    champion: str | None
    """The champion that it met, if there was one."""
    test: int
    """How many challengers this champion has met in pairs of trials, this one included if it did."""
    seeds: tuple[int, ...] = ()
    """One for each pair of trials that has begun."""
    ruling: Ruling = Ruling.OPEN
    reason: str = ""
    trials: int = 0
    """How many trials the search had when it closed. Later ones played no part in it."""
    void: bool = False
    """Whether the machine kept it from being decided. The challenger may then meet this champion again."""
    budget: float | None = None
    """The final budget at the time. It is None as long as the search has never had a ladder."""


@dataclass(frozen=True)
class Submission:
    """A request for a verdict on some code or a setting."""

    id: int
    candidate: Candidate
    """It has the champion's parameters, so it is replaced if the champion changes before the verdict."""
    sent_as: str
    """The id of the candidate that the sender was told."""
    trials_before: int
    """How many trials the search had when it arrived."""
    verdicts_before: int
    """The verdicts up to this one are no answer to it."""
    note: str = ""
    """What the sender expected of it."""
    sender: str = ""
    """Who sent it, if that is known."""
    own_params: Params = field(default_factory=dict)
    """The parameters that it sets itself. Only the others are the champion's."""


@dataclass(frozen=True, kw_only=True)
class ImportedTrial:
    """A trial that ran elsewhere. It guides the proposers, is never ranked, and uses up no budget."""

    key: str
    """What it is known by, so that importing it again adds nothing."""
    source: str
    """Where it came from, in words."""
    params: Params
    score: float | None
    """It is None if the trial failed."""
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class InputChange:
    """The latest change to the data or the installed libraries."""

    version: int
    """The version of the inputs since then."""
    trials: int
    """How many trials had finished."""
    champion: str | None = None
    """The champion at that time, if a target had been set."""
    target: float | None = None
    shortfall: float = 0.0
    """How far that champion was from that target."""


@dataclass(frozen=True)
class SeedUse:
    """What a command's code does with the trial's seed, as far as reading it can tell."""

    reaches: bool = True
    """Whether the seed reaches the program."""
    fixed_at: str | None = None
    """The first line that has a seed of its own, as in `train.py:12: torch.manual_seed(42)`."""
