"""The loop: propose, run, record. Whatever it must not forget is in the ledger before it acts on it."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from nightloop.models.setting import Setting
from nightloop.orchestrator.task import ReadyTask
from nightloop.runs.config import Config
from nightloop.runs.ledger import Ledger
from nightloop.runs.records import Point, State, Trial
from nightloop.runs.units import format_duration
from nightloop.search.proposal import Situation
from nightloop.search.strategy import next_seed, propose, target_reached
from nightloop.training.job import Outcome

if TYPE_CHECKING:
    from nightloop.orchestrator.workers import Flight, Worker

ATTEMPTS = 3
"""How often the machine may lose a trial before that is recorded as its result."""
LOST_IN_A_ROW = 3
CLOCK_SAVE_SECONDS = 5


@dataclass(frozen=True)
class Limits:
    """Both count from the search's very first run."""

    trials: float = math.inf
    seconds: float = math.inf


class Engine:
    def __init__(
        self, config: Config, starts: list[tuple[str, Setting]], task: ReadyTask, ledger: Ledger, limits: Limits
    ) -> None:
        self.config, self.task, self.limits = config, task, limits
        self._starts, self._ledger = starts, ledger
        ledger.requeue_interrupted()
        self.history, self.facts = ledger.history(), ledger.facts()
        self._queue = [trial.id for trial in self.history.trials.values() if trial.state is State.QUEUED]
        self._clock_zero: float | None = None
        self._proposers_dry = False
        self._lost_in_a_row = 0

    @property
    def elapsed(self) -> float:
        """Running time over all runs. This run's clock starts with its first trial."""
        return self.facts.get("elapsed", 0.0) if self._clock_zero is None else time.monotonic() - self._clock_zero

    def stop_reason(self) -> str | None:
        if target_reached(self.history, self.config.target):
            return f"the target of {self.config.target} is reached"
        if self.history.finished >= self.limits.trials:
            return f"the limit of {self.limits.trials} trials is reached"
        if self.broken:
            return f"the machine lost {LOST_IN_A_ROW} trials in a row"
        idle = self.history.counts[State.RUNNING] == 0
        # A wall-clock trial in flight was begun because it fits. A token budget's length is unknown, so it is cut.
        if not self._time_for_a_trial() and (idle or self.task.budget.tokens):
            return f"no further trial fits the limit of {format_duration(self.limits.seconds)}"
        if idle and self._proposers_dry and not self._queue:
            return "the proposers have nothing new to try"
        return None

    @property
    def broken(self) -> bool:
        return self._lost_in_a_row >= LOST_IN_A_ROW

    def turn(self, workers: Sequence["Worker"]) -> list[Trial]:
        """Record what has ended, and give every idle worker a trial. Returns the trials that finished."""
        ended = [self._record(*result, worker.hardware) for worker in workers if (result := worker.poll())]
        for worker in workers:
            if worker.idle and self._may_launch() and (trial := self._next_trial()):
                if self._clock_zero is None:
                    self._clock_zero = time.monotonic() - self.elapsed
                self._store(replace(trial, state=State.RUNNING, started=time.time()))
                candidate = self.history.candidates[trial.candidate]
                worker.launch(trial.id, self.task.job(candidate, trial.seed, worker.seat.memory))
        if self.elapsed - self.facts.get("elapsed", 0.0) > CLOCK_SAVE_SECONDS:
            self._ledger.note(self._remember(elapsed=self.elapsed))
        return [trial for trial in ended if trial.state.finished]

    def close(self, reason: str) -> None:
        """Trials in flight go back to the queue, to run again from their start."""
        self._ledger.requeue_interrupted()
        self._ledger.note(self._remember(elapsed=self.elapsed, stopped=reason))

    def _time_for_a_trial(self) -> bool:
        return self.elapsed + (self.task.budget.seconds or 0) <= self.limits.seconds

    def _may_launch(self) -> bool:
        room = self.history.finished + self.history.counts[State.RUNNING] < self.limits.trials
        return room and self._time_for_a_trial() and self.stop_reason() is None

    def _next_trial(self) -> Trial | None:
        if self._queue:
            return self.history.trials[self._queue.pop(0)]
        if self._proposers_dry:
            return None
        proposal = propose(Situation(self.config, self._starts, self.history, self.facts))
        if proposal is None:
            self._proposers_dry = True
            return None
        candidate = proposal.candidate
        seed = next_seed(self.history, candidate.id, self.config.search.seed)
        trial = Trial(len(self.history.trials) + 1, candidate.id, seed, proposal.proposer)
        self._ledger.enqueue(candidate, trial, self._remember(**proposal.save))
        self.history.candidates.setdefault(candidate.id, candidate)
        self.history.put(trial)
        return trial

    def _record(self, flight: "Flight", outcome: Outcome, hardware: dict[str, Any]) -> Trial:
        trial = self.history.trials[flight.trial]
        trial = replace(trial, machine_faults=trial.machine_faults + outcome.machine_fault)
        if outcome.machine_fault and trial.machine_faults < ATTEMPTS:
            self._queue.append(trial.id)
            return self._store(replace(trial, state=State.QUEUED, started=None))
        self._proposers_dry = False
        self._lost_in_a_row = self._lost_in_a_row + 1 if outcome.machine_fault else 0
        last = flight.curve[-1] if flight.curve else Point(0, 0.0, math.nan)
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
        return self._store(finished, flight.curve)

    def _store(self, trial: Trial, curve: Sequence[Point] = ()) -> Trial:
        before = self.history.leader()
        self.history.put(trial)
        replaced = before is not None and before is not self.history.leader()
        news = self._remember(elapsed=self.elapsed, promotions=self.facts.get("promotions", 0) + replaced)
        self._ledger.update(trial, curve, news)
        return trial

    def _remember(self, **news: Any) -> dict[str, Any]:
        self.facts.update(news)
        return news
