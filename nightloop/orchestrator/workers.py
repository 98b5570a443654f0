"""The engine's side of the workers. Deadlines and memory limits are enforced here, outside the trial."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import psutil
import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError

from nightloop.errors import NightloopError
from nightloop.orchestrator.actor import TrialActor
from nightloop.orchestrator.machine import Seat
from nightloop.runs.records import Point, State
from nightloop.runs.units import format_duration
from nightloop.training.command.job import CommandJob
from nightloop.training.job import Job, Outcome

START_SECONDS = 300
START_ATTEMPTS = 3
PAUSE_SECONDS = 2
CENSUS_SECONDS = 1


@dataclass
class Flight:
    """A trial on a worker."""

    trial: int
    job: Job | CommandJob
    events: Any
    began: float = field(default_factory=time.monotonic)
    heard: float = field(default_factory=time.monotonic)
    watched: float = field(default_factory=time.monotonic)
    counted: float = field(default_factory=time.monotonic)
    offspring: list[psutil.Process] = field(default_factory=list)
    phase: str = "building"
    curve: list[Point] = field(default_factory=list)


class Worker:
    """One warm actor. After it overruns or dies, a fresh one takes its seat."""

    def __init__(self, seat: Seat, grace: float, actor_type: type = TrialActor) -> None:
        self.seat, self._grace = seat, grace
        self._actor_type: Any = ray.remote(num_cpus=0)(actor_type)
        self.flight: Flight | None = None
        self.hardware: dict[str, Any] = {}
        self._failed_starts = 0
        self._start()

    @property
    def idle(self) -> bool:
        return self._process is not None and self.flight is None

    @property
    def awaited(self) -> Any:
        """What `ray.wait` can watch for this worker's next word."""
        return self.flight.events if self.flight else None if self._process else self._introduction

    def launch(self, trial: int, job: Job | CommandJob) -> None:
        self.flight = Flight(trial, job, self._actor.run.remote(job))

    def poll(self) -> tuple[Flight, Outcome] | None:
        """Take in what the actor has said. Returns a trial once, when it is over."""
        if self._process is None:
            self._check_start()
        if (flight := self.flight) is None:
            return None
        try:
            outcome = self._listen(flight)
        except RayError as error:
            outcome = Outcome(State.FAILED, reason=_describe(error), machine_fault=True)
            self._replace()
        if outcome is None and (breach := self._breach(flight)):
            outcome = Outcome(State.FAILED, reason=breach)
            self._replace()
        if outcome is None:
            return None
        self.flight = None
        return flight, outcome

    def _start(self) -> None:
        self._actor: Any = self._actor_type.remote(self.seat)
        self._introduction = self._actor.introduce.remote()
        self._process: psutil.Process | None = None
        self._started = time.monotonic()

    def _replace(self) -> None:
        ray.kill(self._actor)
        if self._process:
            with suppress(psutil.NoSuchProcess):
                self._process.kill()  # ray.kill only asks, and a frozen process cannot answer
        self._start()

    def _check_start(self) -> None:
        try:
            if _has_spoken(self._introduction):
                pid, self.hardware = ray.get(self._introduction)
                self._process, self._failed_starts = psutil.Process(pid), 0
            elif time.monotonic() - self._started > START_SECONDS:
                raise NightloopError(f"No worker came up within {START_SECONDS} s. Run again to carry on.")
        except (RayError, psutil.NoSuchProcess) as error:
            self._failed_starts += 1
            if self._failed_starts == START_ATTEMPTS:
                raise NightloopError(f"Workers cannot start: {_last_line(error)} Run again to carry on.") from None
            self._replace()

    def _listen(self, flight: Flight) -> Outcome | None:
        while _has_spoken(flight.events):
            event = ray.get(next(flight.events))
            if isinstance(event, Outcome):
                return event
            flight.heard, flight.phase = time.monotonic(), event.phase
            if event.point:
                flight.curve.append(event.point)
        return None

    def _breach(self, flight: Flight) -> str | None:
        now, budget, grace = time.monotonic(), flight.job.budget.seconds, format_duration(self._grace)
        if (pause := now - flight.watched) > PAUSE_SECONDS:
            # We were stopped or asleep ourselves, and very likely so was the trial. That is not its fault.
            flight.began, flight.heard = flight.began + pause, min(now, flight.heard + pause)
        flight.watched = now
        extra = flight.job.extra_seconds
        if now - flight.heard > self._grace + extra * (
            flight.phase == "building" or isinstance(flight.job, CommandJob)
        ):
            return f"timed out: no sign of life for {grace} (budget.grace) while {flight.phase}"
        if budget and now - flight.began > budget + self._grace + extra:
            return f"timed out: still {flight.phase} {grace} (budget.grace) after its {format_duration(budget)}"
        if (allowed := flight.job.memory) and (used := self._memory(flight)) > allowed:
            return f"out of memory: took {used / 1e9:.1f} GB of {allowed / 1e9:.1f} GB (workers.memory)"
        return None

    def _memory(self, flight: Flight) -> int:
        """The worker's own or, if that is more, what the processes that it has started take together."""
        with suppress(psutil.Error):
            assert self._process
            if time.monotonic() - flight.counted > CENSUS_SECONDS:
                flight.counted, flight.offspring = time.monotonic(), self._process.children(recursive=True)
            return max(_private_bytes(self._process), sum(map(_private_bytes, flight.offspring)))
        return 0


def _private_bytes(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        usage = process.memory_info()
        return usage.rss - getattr(usage, "shared", 0)  # mapped libraries and token files cost nothing
    return 0


def wait_for_any(workers: Sequence[Worker], seconds: float) -> None:
    if awaited := [worker.awaited for worker in workers if worker.awaited is not None]:
        ray.wait(awaited, timeout=seconds)
    else:
        time.sleep(seconds)


def _has_spoken(awaited: Any) -> bool:
    return bool(ray.wait([awaited], timeout=0)[0])


def _last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2][:300]


def _describe(error: RayError) -> str:
    if isinstance(error, OutOfMemoryError):
        return "out of memory: the whole machine ran short, and Ray ended the worker"
    return f"the worker raised {_last_line(error)}" if isinstance(error, RayTaskError) else "the worker died"
