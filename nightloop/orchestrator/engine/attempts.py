"""Turns attempts into results. A trial that the machine loses, or that a crash interrupts, gets another attempt."""

import logging
import math
import time
from dataclasses import replace
from typing import NamedTuple

from nightloop.orchestrator.engine.metrics import with_checked_metrics
from nightloop.orchestrator.engine.pacing import Pacing
from nightloop.orchestrator.workers.protocol import AttemptResult
from nightloop.runs.ledger.recorder import Recorder
from nightloop.runs.ledger.records import ENGINE_DIED, Point, State, Trial

ATTEMPTS = 3
"""How often the machine may lose a trial before that is recorded as its result."""

_log = logging.getLogger(__name__)


class ScoreSource(NamedTuple):
    """Where a command's score was read from, in a sentence for the user."""

    trial: int
    text: str


def may_be_retried(trial: Trial) -> bool:
    """Whether the trial gets another attempt if the machine loses its present or next one."""
    return trial.machine_faults + 1 < ATTEMPTS


class Attempts:
    """Records the beginning and the end of each attempt at a trial."""

    def __init__(self, recorder: Recorder, pacing: Pacing) -> None:
        self._recorder = recorder
        self._pacing = pacing
        self.lost_in_a_row = 0
        """How many of this run's latest trials lost their last attempt too."""
        self.first_score_source: ScoreSource | None = None
        """Of the first trial in this run whose score a command reported."""

    def begin(self, trial: Trial) -> None:
        self._store(replace(trial, state=State.RUNNING, started=time.time()))

    def end(self, result: AttemptResult) -> Trial:
        """Record how an attempt ended. Returns the trial, which is now either finished or queued again."""
        trial = self._recorder.history.trials[result.trial]
        outcome = result.outcome
        if not outcome.machine_fault:
            self.lost_in_a_row = 0
            result = replace(result, outcome=with_checked_metrics(outcome, self._recorder.history.objective))
            return self._finish(trial, result, result.outcome.reason)

        _log.info("Trial %d lost an attempt: %s", trial.id, outcome.reason)
        if may_be_retried(trial):
            return self._requeue(_charged(trial))
        self.lost_in_a_row += 1
        return self._finish(_charged(trial), result, f"{outcome.reason} ({ATTEMPTS} attempts)")

    def charge_for_a_crash(self) -> None:
        """Take an attempt from each trial that was running when the engine died.

        One of them may have been the cause, by filling the disk or by taking Ray or the machine down.
        """
        history = self._recorder.history
        for trial in history.trials_in(State.RUNNING):
            _log.info("Trial %d lost an attempt: %s", trial.id, ENGINE_DIED)
            if may_be_retried(trial):
                self._requeue(_charged(trial))
                continue
            failed = replace(
                _charged(trial),
                state=State.FAILED,
                reason=f"{ENGINE_DIED} ({ATTEMPTS} attempts)",
                ended=trial.started,  # when it really ended is not known
                inputs=history.inputs,
            )
            self._store(failed)

    def _requeue(self, trial: Trial) -> Trial:
        queued = replace(trial, state=State.QUEUED, started=None)
        self._store(queued)
        return queued

    def _finish(self, trial: Trial, result: AttemptResult, reason: str | None) -> Trial:
        history = self._recorder.history
        outcome = result.outcome
        has_score = outcome.score is not None
        last_point = _last_point(result)
        finished = replace(
            trial,
            state=outcome.state,
            score=outcome.score,
            reason=reason,
            at_fault=not (has_score or outcome.machine_fault or outcome.state is State.PRUNED),
            starved=has_score and outcome.reason is not None,  # nothing else gives a score a remark
            tokens=last_point.tokens,
            seconds=last_point.seconds,
            hardware=result.hardware,
            ended=time.time(),
            inputs=history.inputs,
            metrics=dict(outcome.metrics),
            estimate=outcome.estimate,
            curve_source=outcome.curve_source,
        )
        parameters = None
        if outcome.parameters and history.candidates[trial.candidate].code:
            parameters = outcome.parameters  # a model file's size is known only once it has been built
        self._recorder.update_trial(
            finished,
            elapsed=self._pacing.elapsed,
            curve=outcome.curve or result.curve,
            parameters=parameters,
        )
        if has_score and outcome.score_source and self.first_score_source is None:
            self.first_score_source = ScoreSource(trial.id, outcome.score_source)
        return finished

    def _store(self, trial: Trial) -> None:
        self._recorder.update_trial(trial, elapsed=self._pacing.elapsed)


def _charged(trial: Trial) -> Trial:
    """The trial with one more lost attempt."""
    return replace(trial, machine_faults=trial.machine_faults + 1)


def _last_point(result: AttemptResult) -> Point:
    """How far an attempt got. A command reports no points while it runs, and its seconds only at the end."""
    if result.curve:
        return result.curve[-1]
    return Point(tokens=0, seconds=result.outcome.seconds or 0.0, loss=math.nan)
