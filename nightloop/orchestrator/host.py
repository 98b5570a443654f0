"""The machine that a worker runs on, as the engine needs it: this one here, or a cluster's in node.py."""

import time
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import psutil

from nightloop.errors import NightloopError
from nightloop.orchestrator.machine import Seat
from nightloop.training.command.job import CommandJob
from nightloop.training.job import Job

START_SECONDS = 300
CENSUS_SECONDS = 1
AnyJob = Job | CommandJob


class Processes:
    """Our workers on this machine. A process is known from its introduction, so a reused number is never hit."""

    def __init__(self) -> None:
        self._families: dict[int, tuple[psutil.Process, list[psutil.Process], float]] = {}

    def adopt(self, pid: int) -> None:
        with suppress(psutil.NoSuchProcess):
            self._families[pid] = psutil.Process(pid), [], time.monotonic()

    def kill(self, pid: int) -> None:
        with suppress(KeyError, psutil.NoSuchProcess):
            self._families.pop(pid)[0].kill()

    def memory(self, pid: int) -> int:
        """The worker's own or, if that is more, what the processes that it has started take together."""
        with suppress(KeyError, psutil.Error):
            process, offspring, counted = self._families[pid]
            if time.monotonic() - counted > CENSUS_SECONDS:
                offspring = process.children(recursive=True)
                self._families[pid] = process, offspring, time.monotonic()
            return max(_private_bytes(process), sum(map(_private_bytes, offspring)))
        return 0


def _private_bytes(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        usage = process.memory_info()
        return usage.rss - getattr(usage, "shared", 0)  # mapped libraries and token files cost nothing
    return 0


class Host(Processes):
    """This machine."""

    start_seconds: float = START_SECONDS
    gone: str | None = None
    """Why none of its workers will ever speak again."""

    @property
    def answers(self) -> bool:
        return True

    def placement(self, seat: Seat) -> dict[str, Any]:
        """An actor's options."""
        return {"num_cpus": 0}

    def deliver(self, job: AnyJob) -> Future[AnyJob]:
        """The job in this machine's own paths, once all that it reads is there."""
        delivered = Future[AnyJob]()
        delivered.set_result(job)
        return delivered

    def give_up(self, reason: str) -> None:
        raise NightloopError(f"{reason} Run again to carry on.")
