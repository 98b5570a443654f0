"""What goes to a worker and what comes back. Nothing here imports torch, so the engine need not load it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nightloop.config.constraints import Constraint
from nightloop.config.recipe import Params
from nightloop.runs.ledger.records import Point, State
from nightloop.training.data.corpus import WindowShape

HEARTBEAT_SECONDS = 0.5
"""How often a running trial sends a sign of life."""


@dataclass(frozen=True)
class TrialBudget:
    """The seconds or the tokens that one trial gets. A command may have neither."""

    seconds: float | None = None
    tokens: int | None = None
    """Counts the tokens that the model reads, the prefix included."""

    def at(self, rung: float | None) -> "TrialBudget":
        """Return a trial's own budget, given in this one's unit. None leaves it as it is."""
        if rung is None:
            return self
        return TrialBudget(tokens=int(rung)) if self.tokens else TrialBudget(seconds=float(rung))

    def used(self, tokens: float, seconds: float) -> float:
        """Return the share of the budget that so many tokens and seconds are."""
        if self.tokens:
            return tokens / self.tokens
        return seconds / (self.seconds or math.inf)


@dataclass(frozen=True)
class ModelFile:
    """A candidate's code as it travels to a worker, which has no code store."""

    source: bytes
    build_seconds: float
    """The time that importing it and building its model may take."""


@dataclass(frozen=True)
class TrainingJob:
    """What is needed to train and score one language model on one seed."""

    model: dict[str, Any] | ModelFile
    """A setting as the JSON that the ledger holds, or a model file."""
    params: Params
    seed: int
    corpus: Path
    window_shape: WindowShape
    budget: TrialBudget
    memory: int
    """The worker's share of the machine's memory, in bytes."""
    split: str = "validation"
    cpu_share: float = 1.0
    """How much of a core the worker can expect, with all workers busy."""
    may_retry: bool = False
    """Whether to give up as soon as the machine disturbs a timed trial. If not, the score carries a remark."""
    rescore_seconds: float = 0.0
    """The time for the longer audit that comes before a promotion, or 0 if there is none."""
    graph: Path | None = None
    constraints: tuple[Constraint, ...] = ()
    """A model whose size breaks one of them is rejected, and not trained."""

    @property
    def extra_seconds(self) -> float:
        """The time that it may take beyond its budget and the grace."""
        if isinstance(self.model, ModelFile):
            return self.rescore_seconds + self.model.build_seconds
        return self.rescore_seconds


@dataclass(frozen=True, kw_only=True)
class GpuCheck:
    """What a short test on one card showed."""

    fault: str = ""
    """Why the card cannot be used, if it cannot."""
    flops: float = 0.0
    slowdown: float = 1.0
    """How many times longer its work took, because other programs had turns on it."""
    memory_taken: float = 0.0
    """The share of its memory that other programs have."""


@dataclass(frozen=True)
class Progress:
    """A running trial's sign of life: what it is doing, and perhaps a new point of its curve."""

    phase: str
    point: Point | None = None
    curve: Sequence[Point] = ()
    """A command sends its whole curve so far instead, now and then, since it is thinned as it grows."""


@dataclass(frozen=True)
class Outcome:
    """How one attempt at a trial ended."""

    state: State
    score: float | None = None
    reason: str | None = None
    """Why there is no score. Beside a score, it says how the machine disturbed the trial."""
    machine_fault: bool = False
    """The trial was lost through no fault of the candidate, and is worth another attempt."""
    seconds: float | None = None
    curve: Sequence[Point] = ()
    """A command reports its seconds and its final curve here."""
    curve_source: str = ""
    score_source: str | None = None
    """For a command, the place and the line that the score was read from, safe to print."""
    parameters: int | None = None
    """The size of a model file's model, which is known only once it is built."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """The numbers that it reports beside its score."""
    estimate: float | None = None
    """If it was pruned, the score that it was heading for."""
