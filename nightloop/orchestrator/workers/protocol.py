"""What the engine needs of its workers. Nothing here imports Ray, so tests and benchmarks can bring their own."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from nightloop.runs.ledger.records import Point
from nightloop.tasks.base import Job
from nightloop.tasks.resources import WorkerResources
from nightloop.training.job import Outcome


@dataclass(kw_only=True)
class Attempt:
    """One run of a trial on a worker, while it goes on."""

    trial: int
    began: float = field(default_factory=time.monotonic)
    phase: str = "sending"
    """What the trial last said that it was doing."""
    curve: list[Point] = field(default_factory=list)
    """The points that it has reported so far."""
    whole_curve: Sequence[Point] = ()
    """The curve that it last reported as a whole, as a command does. That is only shown, and never recorded."""


@dataclass(frozen=True, kw_only=True)
class AttemptResult:
    """How an attempt ended, and on what hardware."""

    trial: int
    outcome: Outcome
    curve: Sequence[Point]
    """The points that it reported while it ran."""
    hardware: dict[str, Any]


class Worker(Protocol):
    """Runs one trial at a time. No method waits."""

    resources: WorkerResources
    created: float
    """When it was made, by `time.monotonic`."""
    hardware: dict[str, Any]
    """What it runs on. This is empty until it has started."""
    hardware_key: str
    """The kind of that hardware, as `history.hardware_key` gives it. This too is empty until it has started."""

    @property
    def attempt(self) -> Attempt | None:
        """What it is running."""

    @property
    def idle(self) -> bool:
        """Whether it can take a trial now."""

    def launch(self, trial: int, job: Job) -> None:
        """Begin an attempt at the trial with this number."""

    def poll(self) -> AttemptResult | None:
        """Take in what the attempt has reported. When it is over, return its result, once."""


class Pool(Protocol):
    """The workers of one search."""

    @property
    def workers(self) -> Sequence[Worker]:
        """Those that there are now."""

    def tend(self) -> list[str]:
        """Follow the machines as they come and go. Returns messages for the user, and raises if no trial can run."""

    def wait(self, seconds: float) -> None:
        """Wait until some worker has something to report, but no longer than this."""
