"""What a display is told about a running search."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from nightloop.config.loop_yaml import Config
from nightloop.orchestrator.engine.attempts import ScoreSource
from nightloop.orchestrator.engine.engine import Engine
from nightloop.orchestrator.engine.pacing import Limits
from nightloop.orchestrator.workers.protocol import Worker
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.metadata import Metadata
from nightloop.runs.ledger.records import Point, Trial
from nightloop.training.job import TrialBudget

WORKERS_LISTED = 16
"""A status describes no more workers than this, though a cluster may have a thousand."""


@dataclass(frozen=True, kw_only=True)
class WorkerStatus:
    """What one worker is doing."""

    phase: str
    """`starting`, `idle`, or the phase of its trial."""
    trial: int | None = None
    seconds: float = 0.0
    """How long its trial has run."""
    last_point: Point | None = None
    """The latest point of its trial's curve."""


@dataclass(frozen=True, kw_only=True)
class EngineStatus:
    """A running search after one turn of its engine. `history` is the engine's own, so it is only to be read."""

    config: Config
    budget: TrialBudget
    """That of a short trial."""
    searches_parameters: bool
    """If not, it runs only a comparison, or what submissions need."""
    limits: Limits
    elapsed: float
    history: History
    metadata: Metadata
    first_score_source: ScoreSource | None
    """Of the first trial in this run whose score a command reported."""
    worker_count: int
    workers: Sequence[WorkerStatus]
    """The first `WORKERS_LISTED` of them."""
    hardware: dict[str, Any] | None
    """That of the first worker that has started, or None while none has."""
    unused_hardware: frozenset[str]
    """The kinds of hardware whose workers stay idle, because their timed trials would not compare."""


class Display(Protocol):
    """Shows a running search to its user."""

    def phase(self, text: str) -> None:
        """Show what is being done while no trial runs."""

    def tell(self, text: str) -> None:
        """Show a warning or a remark, which stays."""

    def update(self, status: EngineStatus, finished: Sequence[Trial]) -> None:
        """Show the state after a turn, and the trials that finished in it."""


def status_of(engine: Engine, workers: Sequence[Worker]) -> EngineStatus:
    return EngineStatus(
        config=engine.config,
        budget=engine.task.budget,
        searches_parameters=engine.searches_parameters,
        limits=engine.limits,
        elapsed=engine.elapsed,
        history=engine.history,
        metadata=engine.metadata,
        first_score_source=engine.first_score_source,
        worker_count=len(workers),
        workers=[_worker_status(worker) for worker in workers[:WORKERS_LISTED]],
        hardware=next((worker.hardware for worker in workers if worker.hardware), None),
        unused_hardware=_unused_hardware(workers, engine.history.hardware_key),
    )


def _worker_status(worker: Worker) -> WorkerStatus:
    attempt = worker.attempt
    if attempt is None:
        return WorkerStatus(phase="idle" if worker.idle else "starting")
    return WorkerStatus(
        phase=attempt.phase,
        trial=attempt.trial,
        seconds=time.monotonic() - attempt.began,
        last_point=attempt.curve[-1] if attempt.curve else None,
    )


def _unused_hardware(workers: Sequence[Worker], ranked_key: str | None) -> frozenset[str]:
    kinds = frozenset(worker.hardware_key for worker in workers if worker.hardware_key)
    if ranked_key not in kinds:  # the search may yet move to any of them
        return frozenset()
    return kinds - {ranked_key}
