"""Keeps a training to the cores that other programs leave free.

A step's threads wait for each other, so one that has to share its core holds up all the rest.
"""

import os
import time
from typing import NamedTuple

import psutil
import torch

FIRST_LOOK_SECONDS = 0.2
INTERVAL_SECONDS = 1.0
LEEWAY = 0.3
"""A core counts as free although others take this share of it."""


class _Reading(NamedTuple):
    time: float
    free_seconds: float
    """How long the cores that we may use have been idle, or working for this process."""


class ThreadGovernor:
    """Keeps torch's threads to the cores that were free of late, up to `most`. An idle machine changes nothing."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._last = _read_cores()
        time.sleep(FIRST_LOOK_SECONDS)
        self._take_free_cores()

    def adjust(self) -> None:
        """Look at the cores again, if that is due. It is cheap enough to call after every step."""
        if time.monotonic() - self._last.time >= INTERVAL_SECONDS:
            self._take_free_cores()

    def _take_free_cores(self) -> None:
        now = _read_cores()
        free_cores = (now.free_seconds - self._last.free_seconds) / (now.time - self._last.time)
        self._last = now
        torch.set_num_threads(max(1, min(self._most, int(free_cores + LEEWAY))))


def take_free_cores(most: int) -> None:
    """Set torch's threads once, for work that is soon over."""
    ThreadGovernor(most)


def _read_cores() -> _Reading:
    cores = psutil.cpu_times(percpu=True)
    if hasattr(os, "sched_getaffinity"):
        allowed = os.sched_getaffinity(0)
        # A container may list its own cores alone, under other numbers.
        if max(allowed) < len(cores):
            cores = [cores[number] for number in allowed]
    idle = sum(core.idle + getattr(core, "iowait", 0.0) for core in cores)
    now = time.monotonic()
    if not idle:  # a sandbox such as gVisor reports only zeros, which would pass for busy cores
        idle = now * len(cores)
    return _Reading(time=now, free_seconds=idle + time.process_time())
