"""One trial of a function. It is a command's trial, but for the view and the interpreter, which outlive it."""

import math
from collections.abc import Generator
from dataclasses import replace
from functools import partial

from nightloop.config.kinds.python import DEFAULT_METRIC
from nightloop.runs.capped_log import CappedLog, WholeLines
from nightloop.runs.ledger.records import FOUL, State
from nightloop.system.files import remove_folder
from nightloop.tasks.base import RESTARTING
from nightloop.tasks.command.isolation.choice import view_of
from nightloop.tasks.command.program import AwakeClock, describe_exit, describe_timeout, environment_in
from nightloop.tasks.command.trial import CommandTrial, Run, with_heartbeat
from nightloop.tasks.python.interpreter import Interpreter
from nightloop.tasks.python.interpreter_main import Reply
from nightloop.tasks.python.job import PythonJob
from nightloop.tasks.python.warm_view import Contents, WarmView, WarmViews
from nightloop.training.disturbance import DisturbanceDetector
from nightloop.training.job import HEARTBEAT_SECONDS, Outcome, Progress
from nightloop.units import format_duration

LONGEST_CAUSE = 300
NAMES_LISTED = 8


class FunctionTrial(CommandTrial):
    """Calls the function in one of a worker's warm views, which it opens if there is none for its code."""

    _job: PythonJob

    def __init__(self, job: PythonJob, views: WarmViews, may_fork: bool) -> None:
        super().__init__(job)
        self._views = views
        self._may_fork = may_fork

    def _run_once(self) -> Generator[Progress, None, Run]:
        job = self._job
        log = CappedLog(job.log)
        lines = WholeLines(log, self._mask)
        contents = Contents.of(self._layer, job.inputs, self._fresh_start.hidden)
        warm = self._views.take(contents)
        is_new = warm is None
        if warm is None:
            warm = yield from with_heartbeat("preparing", partial(self._open_warm_view, lines))
        warm.interpreter.to_log = lines.feed
        is_reusable = False
        try:
            reply = (yield from self._load(warm, log)) if is_new else {}
            is_loaded = not reply
            seconds, disturbance = 0.0, None
            if is_loaded:
                reply, seconds, disturbance = yield from self._call(warm.interpreter, log)
            if "overran" in reply:
                warm.interpreter.end()
            lines.feed(b"")
            outcome, complaint = self._outcome_of(reply, log)
            outcome = _allowing_for(disturbance, replace(outcome, seconds=seconds), job.may_retry)
            run = Run(outcome=outcome, complaint=complaint, log=log, written={})
            run, is_as_before = yield from with_heartbeat("checking", partial(self._check, warm, run))
            is_reusable = is_loaded and is_as_before
        finally:
            warm.interpreter.to_log = _drop
            log.save()
            if is_reusable:
                self._views.keep(contents, warm)
            else:
                warm.close()
        return run

    def _open_warm_view(self, lines: WholeLines) -> WarmView:
        job = self._job
        scratch = self._views.new_scratch()
        view = view_of(job.tree, self._layer, self._project_info, scratch)
        try:
            seals = self._open(view)
        except Exception:
            remove_folder(scratch)
            raise
        environment = environment_in(view, job, provided={"trial_dir": str(view.home)})
        return WarmView(view, scratch, seals, Interpreter(view, environment, to_log=lines.feed))

    def _load(self, warm: WarmView, log: CappedLog) -> Generator[Progress, None, Reply]:
        """Have a new interpreter load the function. The reply is empty unless that fails."""
        job = self._job
        stored = job.stored
        warm.interpreter.ask(
            "load",
            call=job.call,
            pickled=job.store.get(stored.pickle) if stored else None,
            root=warm.view.redirect(str(job.tree.root)),
            import_path=stored.import_path if stored else [],
            may_fork=self._may_fork,
        )
        reply = yield from self._await_imports(warm.interpreter, log)
        yield from with_heartbeat("preparing", warm.note_the_import)
        yield Progress(RESTARTING)
        return reply

    def _call(
        self, interpreter: Interpreter, log: CappedLog
    ) -> Generator[Progress, None, tuple[Reply, float, str | None]]:
        """Call the function. Returns its reply, its seconds, and how the machine disturbed it, if it did."""
        job = self._job
        interpreter.ask("call", params=job.arguments, seed=job.seed)
        failure = yield from self._await_imports(interpreter, log)
        if failure:
            return failure, 0.0, None
        budget = job.budget.seconds
        awake = AwakeClock()
        watch = DisturbanceDetector(budget, awake, cpu_share=1.0, slowdown=None) if budget else None
        reply = yield from _await(interpreter, "running", awake, budget + job.grace if budget else math.inf, log)
        return reply or {"overran": describe_timeout(job)}, awake(), watch.disturbance() if watch else None

    def _await_imports(self, interpreter: Interpreter, log: CappedLog) -> Generator[Progress, None, Reply]:
        seconds = self._job.import_seconds
        reply = yield from _await(interpreter, "importing", AwakeClock(), seconds, log)
        if reply is None:
            return {"overran": f"timed out: still importing after {format_duration(seconds)} (budget.build)"}
        return reply

    def _outcome_of(self, reply: Reply, log: CappedLog) -> tuple[Outcome, str | None]:
        """Return the outcome and, if the function ended by itself without a score, what it complained of."""
        lines = log.last_lines()
        if "overran" in reply:
            return _failure(reply["overran"], lines), None
        if "status" in reply:
            return _failure(describe_exit(reply["status"], log), lines), "".join(lines[-1:])
        try:
            score, metrics = _score_and_metrics(reply, self._job.task.metric)
        except ValueError as error:
            cause = "".join(filter(str.isprintable, " ".join(self._mask(str(error)).split())))
            return _failure(cause[:LONGEST_CAUSE], lines), cause
        metrics = {name: value for name, value in metrics.items() if name.isprintable() and self._mask(name) == name}
        return Outcome(State.DONE, score=score, metrics=metrics), None

    def _check(self, warm: WarmView, run: Run) -> tuple[Run, bool]:
        """Return the run with its files and any foul, and whether the view is now as it was before."""
        foul = self._close(warm.view, warm.seals)
        if foul:
            reason = f"{FOUL}{foul} while it ran"
            run = replace(run, outcome=replace(run.outcome, state=State.REJECTED, score=None, reason=reason))
        changes = warm.changes()
        if changes:
            remove_folder(self._job.scratch / "written")  # the run before has left its own
            run = replace(run, written=warm.copy_written(self._job.scratch / "written"))
        if foul or warm.interpreter.has_ended:
            return run, False
        lasting = warm.undo(changes) if changes else []
        if lasting:
            run.log.add(f"[It changed {lasting[0].name}, so the next trial has to import it afresh]\n".encode())
        return run, not lasting


def _await(
    interpreter: Interpreter, phase: str, awake: AwakeClock, seconds: float, log: CappedLog
) -> Generator[Progress, None, Reply | None]:
    """Yield heartbeats until the next reply comes, and return it. After so many seconds, return None."""
    while (reply := interpreter.reply(HEARTBEAT_SECONDS)) is None and awake() <= seconds:
        log.save()
        yield Progress(phase)
    return reply


def _score_and_metrics(reply: Reply, metric: str) -> tuple[float, dict[str, float]]:
    """Read what the function returned. Raises ValueError if that has no score."""
    if "error" in reply:
        raise ValueError(reply["error"])
    numbers = dict(reply["numbers"]) if "numbers" in reply else {metric: reply["number"]}
    if metric == DEFAULT_METRIC and metric not in numbers and "metric" in numbers:
        metric = "metric"
    if metric not in numbers:
        names = ", ".join(list(numbers)[:NAMES_LISTED]) or "nothing"
        raise ValueError(f"it returned a number for {names}, and none for {metric}. Set `metric` to the one to rank by")
    score = numbers.pop(metric)
    if not math.isfinite(score):
        raise ValueError(f"it returned {score} for {metric}")
    return score, numbers


def _failure(cause: str, last_lines: list[str]) -> Outcome:
    return Outcome(State.FAILED, reason="\n".join([cause, *last_lines]))


def _allowing_for(disturbance: str | None, outcome: Outcome, may_retry: bool) -> Outcome:
    """A trial that the machine disturbed is run again. If it may not be, its score is marked as starved."""
    if disturbance and may_retry:
        return Outcome(State.FAILED, reason=disturbance, machine_fault=True)
    if disturbance and outcome.score is not None:
        return replace(outcome, reason=disturbance)
    return outcome


def _drop(printed: bytes) -> None:
    """What a function's threads print between two trials belongs to neither."""
