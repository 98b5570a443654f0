"""One `nightloop run`: bring everything up around the engine, turn it until it stops, and take it all down."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

from nightloop.agent.access import withholding_key
from nightloop.config.loop_yaml import Config
from nightloop.errors import NightloopError
from nightloop.orchestrator.engine.agent_process import AgentProcess
from nightloop.orchestrator.engine.engine import Engine
from nightloop.orchestrator.engine.notify import Notifier
from nightloop.orchestrator.engine.pacing import Limits
from nightloop.orchestrator.engine.plan import Plan
from nightloop.orchestrator.engine.status import Display, status_of
from nightloop.orchestrator.engine.upkeep import Upkeep
from nightloop.orchestrator.workers.pool import open_pool
from nightloop.orchestrator.workers.protocol import Pool, Worker
from nightloop.runs.ledger.ledger import open_ledger
from nightloop.runs.ledger.records import State
from nightloop.runs.mirror.process import BackgroundMirror
from nightloop.runs.workspace import Workspace
from nightloop.search.verdicts.target import target_reached
from nightloop.system.awake import staying_awake
from nightloop.system.signals import interruptible, stop_signals
from nightloop.tasks.base import Doubt
from nightloop.tasks.opening import open_task

INTERRUPTED = "it was interrupted"
TURN_SECONDS = 0.1
"""The longest wait between two turns of the engine."""
MLFLOW_PATIENCE_SECONDS = 60
MLFLOW_PATIENCE_SECONDS_IF_INTERRUPTED = 3

StopReason = Callable[[Engine], str | None]
"""Is asked before every turn why the search should stop, and gives None to let it go on."""


@dataclass(frozen=True, kw_only=True)
class Ending:
    """How a run ended."""

    reason: str
    failed: bool
    """Whether the machine kept the search from going on, or no trial has a score."""
    is_complete: bool
    """Whether more time would bring nothing, as the target is reached or there is nothing left to try."""
    mlflow_fault: str | None
    """Why MLflow is still behind, if it is."""
    doubt: Doubt | None


def run_search(
    plan: Plan,
    display: Display,
    trials: int | None,
    more_seconds: float | None,
    stop_reason: StopReason = Engine.stop_reason,
) -> Ending:
    """Run a search until it stops. `trials` replaces budget.trials, and `more_seconds` what is left of budget.total."""
    workspace = plan.workspace
    mirror = BackgroundMirror(workspace)
    with (
        workspace.engine_lock(),
        closing(mirror),
        closing(Notifier(workspace)) as notifier,
        open_ledger(workspace.ledger, create=True) as ledger,
        closing(AgentProcess(workspace, ledger, display.tell, notifier, wanted=plan.searches_parameters)) as agent,
        withholding_key(workspace),
    ):
        upkeep = Upkeep(workspace, ledger, mirror, display.tell)
        task = open_task(workspace, ledger, display.phase, plan.split)
        limits = _limits(workspace.config, ledger.metadata().elapsed, trials, more_seconds)
        engine = Engine(plan, task, ledger, limits)
        finished_before = engine.history.finished
        agent.inform(engine)

        def before_turn(engine: Engine) -> str | None:
            notifier.watch(engine.history)
            return stop_reason(engine)

        try:
            # A search that is already over starts no workers.
            reason = before_turn(engine) or _run_on_workers(workspace, engine, upkeep, agent, display, before_turn)
        except KeyboardInterrupt:
            reason = INTERRUPTED
        except NightloopError as error:
            engine.close(str(error).removesuffix("."), crashed=True)
            raise
        engine.close(reason)
        upkeep.back_up()

        mlflow_fault = None
        patience = _patience_for_mlflow(reason, finished_before, engine.history.finished)
        if patience:
            display.phase("Bringing MLflow up to date")
            mlflow_fault = upkeep.catch_mlflow_up(patience)
    return Ending(
        reason=reason,
        failed=_has_failed(engine, reason),
        is_complete=reason == plan.exhausted_reason or target_reached(engine.history, workspace.config.target),
        mlflow_fault=mlflow_fault,
        doubt=engine.doubt,
    )


def turn_until_stopped(
    engine: Engine, pool: Pool, display: Display, stop_reason: StopReason, after_turn: Callable[[], None]
) -> str:
    """Turn the engine on the pool's workers until there is a reason to stop, and return that."""
    warning = None
    while (reason := stop_reason(engine)) is None:
        for message in pool.tend():
            display.tell(message)
        finished = engine.turn(pool.workers)
        display.update(status_of(engine, pool.workers), finished)
        if finished and not warning:  # one warning a run is enough
            warning = engine.task.warning(finished) or _early_doubt(engine)
            if warning:
                display.tell(warning)
        after_turn()
        pool.wait(TURN_SECONDS)
    return reason


def _early_doubt(engine: Engine) -> str | None:
    """The user may still be watching, and can spare the search the trials that would make a doubt certain."""
    if engine.doubt is None or engine.doubt.is_certain:
        return None
    return f"Warning: {engine.doubt.text}."


def _run_on_workers(
    workspace: Workspace, engine: Engine, upkeep: Upkeep, agent: AgentProcess, display: Display, stop_reason: StopReason
) -> str:
    """Start the workers, and search until there is a reason to stop or a signal asks for it."""
    for remark in engine.task.remarks():
        display.tell(remark)
    display.phase("Starting the workers")

    def tend(workers: Sequence[Worker] = ()) -> None:
        upkeep.tend(workers)
        agent.tend()
        agent.inform(engine)

    with ExitStack() as stack:
        with interruptible():
            stack.enter_context(staying_awake(display.tell))
            tend()  # MLflow and the agent can load while Ray waits for its own processes
            pool = stack.enter_context(open_pool(workspace))
        stack.callback(agent.close)  # first, so that it submits nothing to a search that has stopped
        signalled = stack.enter_context(stop_signals())

        def stop_reason_or_signal(engine: Engine) -> str | None:
            reason = stop_reason(engine)
            if reason:
                return reason
            return INTERRUPTED if signalled.is_set() else None

        return turn_until_stopped(engine, pool, display, stop_reason_or_signal, after_turn=lambda: tend(pool.workers))


def _limits(config: Config, elapsed: float, trials: int | None, more_seconds: float | None) -> Limits:
    stated = Limits.of(config.budget)
    seconds = elapsed + more_seconds if more_seconds else stated.seconds
    return Limits(trials=trials or stated.trials, seconds=seconds, by_the_wall=bool(more_seconds))


def _patience_for_mlflow(reason: str, finished_before: int, finished: int) -> float:
    """For how many seconds to let MLflow catch up at the end, which may be none. After Ctrl-C the user is waiting."""
    if reason != INTERRUPTED and finished > 0:
        return MLFLOW_PATIENCE_SECONDS
    if finished > finished_before:
        return MLFLOW_PATIENCE_SECONDS_IF_INTERRUPTED
    return 0


def _has_failed(engine: Engine, reason: str) -> bool:
    nothing_scored = engine.history.finished > 0 and not engine.history.counts[State.DONE]
    return engine.broken or (nothing_scored and reason != INTERRUPTED)
