"""One `nightloop run`: bring everything up around the engine, turn it until it stops, and take it all down."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from nightloop.errors import NightloopError
from nightloop.orchestrator.actor import CommandActor, TrialActor, worker_environment
from nightloop.orchestrator.cluster import local_ray
from nightloop.orchestrator.engine import Engine, Limits
from nightloop.orchestrator.machine import take_seats
from nightloop.orchestrator.plan import Plan
from nightloop.orchestrator.signals import stop_signals
from nightloop.orchestrator.task import ReadyLm, open_task
from nightloop.runs.ledger import open_ledger
from nightloop.runs.mirror import BackgroundMirror
from nightloop.runs.records import State, Trial
from nightloop.runs.workspace import Workspace

if TYPE_CHECKING:
    from nightloop.orchestrator.workers import Worker

INTERRUPTED = "it was interrupted"
TURN_SECONDS = 0.1
StopReason = Callable[[Engine], str | None]


class Display(Protocol):
    def phase(self, text: str) -> None: ...
    def update(self, engine: Engine, workers: Sequence["Worker"], finished: Sequence[Trial]) -> None: ...


@dataclass(frozen=True)
class Ending:
    reason: str
    failed: bool
    mlflow_fault: str | None


def run_search(
    plan: Plan,
    display: Display,
    trials: int | None,
    more_seconds: float | None,
    stop_reason: StopReason = Engine.stop_reason,
) -> Ending:
    """`trials` replaces budget.trials, and `more_seconds` what is left of budget.total."""
    workspace, config = plan.workspace, plan.workspace.config
    with workspace.engine_lock(), open_ledger(workspace.ledger, create=True) as ledger:
        task = open_task(workspace, ledger, display.phase, plan.split)
        seconds = ledger.facts().get("elapsed", 0) + more_seconds if more_seconds else config.budget.total
        limits = Limits(trials or config.budget.trials or math.inf, seconds or math.inf)
        engine, mirror = Engine(plan, task, ledger, limits), BackgroundMirror(workspace)
        finished_before = engine.history.finished
        ledger.note({"stopped": None})  # and so it stays if we are killed
        try:
            reason = stop_reason(engine) or _search(workspace, engine, mirror, display, stop_reason)
        except KeyboardInterrupt:
            reason = INTERRUPTED
        except NightloopError as error:
            engine.close(str(error).removesuffix("."))
            raise
        engine.close(reason)
        if engine.history.finished > (finished_before if reason == INTERRUPTED else 0):
            display.phase("Bringing MLflow up to date")
            mirror.close(patience=3 if reason == INTERRUPTED else 30)
    nothing_scored = engine.history.finished > 0 and not engine.history.counts[State.DONE]
    return Ending(reason, engine.broken or (nothing_scored and reason != INTERRUPTED), mirror.fault)


def _search(
    workspace: Workspace, engine: Engine, mirror: BackgroundMirror, display: Display, stop_reason: StopReason
) -> str:
    display.phase("Starting the workers")
    with take_seats(workspace.config.workers) as seats, local_ray(len(seats), worker_environment(seats[0])) as cluster:
        from nightloop.orchestrator.workers import Worker, wait_for_any  # imports Ray, so only now that it is set up

        actor_type = TrialActor if isinstance(engine.task, ReadyLm) else CommandActor
        workers = [Worker(seat, workspace.config.budget.grace, actor_type) for seat in seats]
        mirror.start()
        mirror.loaded.wait(timeout=30)  # its start-up would take CPU time from the first trials
        with stop_signals() as stop:  # after Ray has set its own handlers
            while (reason := stop_reason(engine)) is None and not stop.is_set():
                cluster.require_alive()
                finished = engine.turn(workers)
                if finished:
                    mirror.wake()
                display.update(engine, workers, finished)
                wait_for_any(workers, TURN_SECONDS)
    return reason or INTERRUPTED
