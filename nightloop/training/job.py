"""What goes to a worker and what comes back. No torch, so the engine need not load it."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nightloop.runs.recipe import Params
from nightloop.runs.records import Point, State
from nightloop.training.data.corpus import Protocol


@dataclass(frozen=True)
class TrialBudget:
    """Exactly one of the two. Tokens are those that the model reads, prefix included."""

    seconds: float | None = None
    tokens: int | None = None

    def used(self, tokens: float, seconds: float) -> float:
        return tokens / self.tokens if self.tokens else seconds / (self.seconds or math.inf)


@dataclass(frozen=True)
class Job:
    setting: dict[str, Any]
    params: Params
    seed: int
    corpus: Path
    protocol: Protocol
    budget: TrialBudget
    memory: int
    """The worker's share of the machine's memory, in bytes."""
    split: str = "validation"
    cpu_share: float = 1.0
    """How much of a core the worker can expect, with all workers busy."""
    may_rerun: bool = False
    """Whether to give up as soon as the machine disturbs a timed trial. If not, the score carries a remark."""


@dataclass(frozen=True)
class Progress:
    phase: str
    point: Point | None = None


@dataclass(frozen=True)
class Outcome:
    state: State
    score: float | None = None
    reason: str | None = None
    machine_fault: bool = False
    """The trial was lost through no fault of the candidate, and is worth another attempt."""
