"""An attempt's deadlines. They are enforced from the engine, since a trial that hangs cannot enforce its own."""

import time
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from nightloop.orchestrator.workers.protocol import Attempt
from nightloop.runs.ledger.records import State
from nightloop.tasks.base import RESTARTING, Job
from nightloop.training.job import Outcome, Progress
from nightloop.units import format_duration

BUILDING = "building"
"""The first phase of every attempt, in which it may be quiet for longer."""
LONG_GAP_SECONDS = 2
"""Two polls of a worker are usually a tenth of a second apart."""
BUSY_SHARE = 0.1
"""A long gap is the engine's own slow turn, and no pause of the machine, if it computed for this share of it."""


class Gap(NamedTuple):
    """A long time in which the engine did not look at a worker."""

    seconds: float
    paused_seconds: float
    """For how much of it the machine stood still, as when it was asleep. This is 0 if the engine was merely busy."""


class GapDetector:
    """Notices long gaps between two polls."""

    def __init__(self) -> None:
        self._polled_at = time.monotonic()
        self._cpu_when_polled = time.thread_time()

    def since_last_poll(self) -> Gap | None:
        """The gap since the last call, if it was long."""
        now = time.monotonic()
        cpu_now = time.thread_time()
        seconds = now - self._polled_at
        busy_seconds = cpu_now - self._cpu_when_polled
        self._polled_at = now
        self._cpu_when_polled = cpu_now
        if seconds <= LONG_GAP_SECONDS:
            return None
        still_seconds = seconds - busy_seconds
        was_paused = still_seconds > LONG_GAP_SECONDS and busy_seconds < BUSY_SHARE * seconds
        return Gap(seconds, paused_seconds=still_seconds if was_paused else 0.0)


@dataclass(kw_only=True)
class WatchedAttempt(Attempt):
    """An attempt with its two deadlines: one for its next sign of life, and one for its end."""

    job: Job
    grace: float
    """`budget.grace`, in seconds."""
    last_heard: float = field(default_factory=time.monotonic)
    paused_seconds: float = 0.0
    """For how much of it the machine stood still."""

    def start_clocks(self) -> None:
        """Begin to count its time, now that its worker has the job."""
        self.phase = BUILDING
        self.began = time.monotonic()
        self.last_heard = self.began

    def note_sign_of_life(self) -> None:
        self.last_heard = time.monotonic()

    def note_progress(self, progress: Progress) -> None:
        self.phase = progress.phase
        if progress.phase == RESTARTING:
            self.began = time.monotonic()
        if progress.curve:
            self.whole_curve = progress.curve
        if progress.point:
            self.curve.append(progress.point)

    def allow_for(self, gap: Gap) -> None:
        """Leave a gap out of both deadlines. If the engine was stopped or asleep, very likely so was the worker."""
        now = time.monotonic()
        self.began = min(now, self.began + gap.seconds)
        self.last_heard = min(now, self.last_heard + gap.seconds)
        self.paused_seconds += gap.paused_seconds

    def missed_deadline(self) -> str | None:
        """Which deadline it has missed, in words, if any."""
        now = time.monotonic()
        allowed_silence = self.grace
        if self.phase == BUILDING or self.job.may_be_quiet:
            allowed_silence += self.job.extra_seconds
        if now - self.last_heard > allowed_silence:
            return f"timed out: no sign of life for {format_duration(self.grace)} (budget.grace) while {self.phase}"

        budget = self.job.budget.seconds
        if budget and now - self.began > budget + self.grace + self.job.extra_seconds:
            lateness = f"{format_duration(self.grace)} (budget.grace) after its {format_duration(budget)}"
            return f"timed out: still {self.phase} {lateness}"
        return None

    def blame_any_pause(self, outcome: Outcome) -> Outcome:
        """Make a failure the machine's fault if it was paused. The trial's own clocks ran on, and may have ended it."""
        if not self.paused_seconds or outcome.state is not State.FAILED or outcome.machine_fault:
            return outcome
        reason = f"the machine was paused: it stood still for {self.paused_seconds:.0f} s, and then {outcome.reason}"
        return replace(outcome, reason=reason, machine_fault=True)
