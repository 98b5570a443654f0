"""The loop: propose, run, record, judge. Whatever it must not forget is in the ledger before it acts on it."""

import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from statistics import median
from typing import TYPE_CHECKING, Any

from nightloop.orchestrator.plan import Plan
from nightloop.orchestrator.task import ReadyLm, ReadyTask
from nightloop.runs.ledger import Ledger
from nightloop.runs.records import Point, State, Trial
from nightloop.runs.units import format_duration
from nightloop.search.proposal import Situation
from nightloop.search.strategy import starts_done
from nightloop.search.submissions import waiting
from nightloop.search.verdicts import next_ruling, target_reached
from nightloop.training.job import Outcome

if TYPE_CHECKING:
    from nightloop.orchestrator.workers import Flight, Worker

ATTEMPTS = 3
"""How often the machine may lose a trial before that is recorded as its result."""
LOST_IN_A_ROW = 3
FAILURES_TO_GIVE_UP = 10
CLOCK_SAVE_SECONDS = 5
PACE_TRIALS = 32
SHORT_TRIAL_SECONDS = 120
"""Up to here the next trial is proposed ahead. A longer one is worth a moment's wait for the very latest result."""
ROLL_CALL_SECONDS = 60


@dataclass(frozen=True)
class Limits:
    """Both count from the search's very first run."""

    trials: float = math.inf
    seconds: float = math.inf


class Engine:
    def __init__(self, plan: Plan, task: ReadyTask, ledger: Ledger, limits: Limits) -> None:
        self.config, self.task, self.limits = plan.workspace.config, task, limits
        self._plan, self._ledger = plan, ledger
        ledger.requeue_interrupted()
        self.history, self.facts = ledger.history(), ledger.facts()
        self._queue = [trial.id for trial in self.history.trials.values() if trial.state is State.QUEUED]
        self._fixed_seconds = (task.budget.seconds or 0) * isinstance(task, ReadyLm)  # a command's is only a deadline
        self._clock_zero: float | None = None
        self._lost_in_a_row, self._spare = 0, list[Any]()
        self._hopeless_at = self.history.finished + len(self._queue) + len(plan.starts) + FAILURES_TO_GIVE_UP
        self._judge()  # a kill may have come between a result and its ruling
        # So that no worker is started for a search that is over.
        was_dry = not self._queue and self.facts.get("stopped") == plan.when_dry
        self._proposers_dry = was_dry and plan.propose(self._situation(limits.trials)) is None

    @property
    def elapsed(self) -> float:
        """Running time over all runs. This run's clock starts with its first trial."""
        return self.facts.get("elapsed", 0.0) if self._clock_zero is None else time.monotonic() - self._clock_zero

    def stop_reason(self) -> str | None:
        if target_reached(self.history, self.config.target):
            return f"the target of {self.config.target} is reached"
        if self.history.finished >= self.limits.trials:
            return f"the limit of {self.limits.trials} trials is reached"
        if not self.history.counts[State.DONE] and self.history.finished >= self._hopeless_at:
            return "no trial gets a score"
        if self.broken:
            return f"the machine lost {LOST_IN_A_ROW} trials in a row"
        idle = self.history.counts[State.RUNNING] == 0
        # A wall-clock trial in flight was begun because it fits. Any other's length is unknown, so it is cut.
        if not self._time_for_a_trial() and (idle or not self._fixed_seconds):
            return f"no further trial fits the limit of {format_duration(self.limits.seconds)}"
        if idle and self._proposers_dry and not self._queue:
            return self._plan.when_dry
        return None

    @property
    def broken(self) -> bool:
        return self._lost_in_a_row >= LOST_IN_A_ROW

    def turn(self, workers: Sequence["Worker"]) -> list[Trial]:
        """Record what has ended, and give every idle worker a trial. Returns the trials that finished."""
        ended = [self._record(*result, worker.hardware) for worker in workers if (result := worker.poll())]
        if arrived := self._ledger.submissions(after=len(self.history.submissions)):
            self.history.submissions += arrived
            self._proposers_dry = False
            self._judge()
        fit = self._alike(workers)
        for worker in fit:
            if worker.idle and self._may_launch():
                if not (trial := self.history.trials[self._queue.pop(0)] if self._queue else self._propose(len(fit))):
                    break
                if self._clock_zero is None:
                    self._clock_zero = time.monotonic() - self.elapsed
                self._store(replace(trial, state=State.RUNNING, started=time.time()))
                may_rerun = trial.machine_faults + 1 < ATTEMPTS
                worker.launch(trial.id, self.task.job(self.history, trial, worker.seat, may_rerun))
        expected = len(fit) or len(workers)  # they may still be starting
        if expected and self._wants_one_ready(expected) and (trial := self._propose(expected)):
            self._queue.append(trial.id)
        if self.elapsed - self.facts.get("elapsed", 0.0) > CLOCK_SAVE_SECONDS:
            self._ledger.note(self._remember(elapsed=self.elapsed))
        return [trial for trial in ended if trial.state.finished]

    def close(self, reason: str) -> None:
        """Trials in flight go back to the queue, to run again from their start."""
        self._ledger.requeue_interrupted()
        self._ledger.note(self._remember(elapsed=self.elapsed, stopped=reason))

    def _time_for_a_trial(self) -> bool:
        return self.elapsed + self._fixed_seconds <= self.limits.seconds

    def _may_launch(self) -> bool:
        room = self.history.finished + self.history.counts[State.RUNNING] < self.limits.trials
        return room and self._time_for_a_trial() and self.stop_reason() is None

    def _wants_one_ready(self, workers: int) -> bool:
        """So that no worker waits for a proposal. One worker on a token budget does wait, and so repeats exactly."""
        if self._queue or (workers == 1 and not self.task.budget.seconds):
            return False
        length = self._trial_seconds()
        has_time = 0 < length < SHORT_TRIAL_SECONDS and self.elapsed + 2 * length < self.limits.seconds
        return has_time and self._may_launch() and not waiting(self.history)

    def _alike(self, workers: Sequence["Worker"]) -> Sequence["Worker"]:
        """Under a time budget one kind of hardware trains and is ranked: the last, or without any the commonest."""
        if not self.task.budget.seconds:
            return workers
        kinds = Counter(worker.machine for worker in workers if worker.machine)
        if kinds and self.history.machine not in kinds:
            [(machine, count)] = kinds.most_common(1)
            awaited = sum(not w.machine and time.monotonic() - w.created < ROLL_CALL_SECONDS for w in workers)
            if awaited <= (0 if self.history.machine else count):
                self._ledger.note(self._remember(machine=machine))
                self.history = self._ledger.history()
        return [worker for worker in workers if worker.machine and worker.machine == self.history.machine]

    def _trial_seconds(self) -> float:
        latest = (trial for trial in reversed(self.history.trials.values()) if trial.ended and trial.started)
        lengths = [(trial.ended or 0) - (trial.started or 0) for trial in islice(latest, PACE_TRIALS)]
        return median(lengths) if lengths else self._fixed_seconds

    def _horizon(self, workers: int) -> float:
        """How many trials the search will have at its limit, so that some can be kept for a closing verdict."""
        length = self._trial_seconds()
        if math.isinf(self.limits.seconds) or length <= 0:
            return self.limits.trials
        return min(
            self.limits.trials, self.history.finished + int(workers * (self.limits.seconds - self.elapsed) / length)
        )

    def _situation(self, horizon: float = math.inf) -> Situation:
        return Situation(self.config, self._plan.starts, self._plan.moves, self.history, self.facts, horizon)

    def _propose(self, workers: int) -> Trial | None:
        if self._proposers_dry:
            return None
        situation = replace(self._situation(self._horizon(workers)), workers=workers, spare=self._spare)
        if (proposal := self._plan.propose(situation)) is None:
            self._proposers_dry = True
            self._ledger.note(self._remember(**situation.news))
            return None
        trial = proposal.enter(situation)
        self._ledger.enqueue(proposal.candidate, trial, proposal.verdict, self._remember(**situation.news))
        return trial

    def _judge(self) -> None:
        while verdict := next_ruling(self.history, self.history.title is not None or starts_done(self._situation())):
            self._ledger.rule(verdict)
            self.history.rule(verdict)

    def _record(self, flight: "Flight", outcome: Outcome, hardware: dict[str, Any]) -> Trial:
        trial = self.history.trials[flight.trial]
        trial = replace(trial, machine_faults=trial.machine_faults + outcome.machine_fault)
        if outcome.machine_fault and trial.machine_faults < ATTEMPTS:
            self._queue.append(trial.id)
            return self._store(replace(trial, state=State.QUEUED, started=None))
        self._proposers_dry = False
        self._lost_in_a_row = self._lost_in_a_row + 1 if outcome.machine_fault else 0
        last = flight.curve[-1] if flight.curve else Point(0, outcome.seconds or 0.0, math.nan)
        if (candidate := self.history.candidates[trial.candidate]).code and outcome.parameters:
            self.history.candidates[candidate.id] = candidate = replace(candidate, parameters=outcome.parameters)
            self._ledger.resize(candidate)
        finished = replace(
            trial,
            state=outcome.state,
            score=outcome.score,
            reason=f"{outcome.reason} ({ATTEMPTS} attempts)" if outcome.machine_fault else outcome.reason,
            at_fault=outcome.score is None and not outcome.machine_fault,
            tokens=last.tokens,
            seconds=last.seconds,
            hardware=hardware,
            ended=time.time(),
        )
        self._store(finished, outcome.curve or flight.curve, outcome.diagnostics)
        self._judge()
        return finished

    def _store(self, trial: Trial, curve: Sequence[Point] = (), figures: Mapping[str, float] | None = None) -> Trial:
        self.history.put(trial)
        self._ledger.update(trial, curve, self._remember(elapsed=self.elapsed), figures)
        return trial

    def _remember(self, **news: Any) -> dict[str, Any]:
        self.facts.update(news)
        return news
