"""The worker's side: a process that loads what it needs once, and then runs one trial after another."""

import os
from collections.abc import Iterator
from typing import Any

from nightloop.orchestrator.machine import Seat
from nightloop.training.command.job import CommandJob
from nightloop.training.command.trial import run_command
from nightloop.training.job import Job, Outcome, Progress
from nightloop.training.processor import cpu_name


def worker_environment(seat: Seat) -> dict[str, str]:
    rocm_fused_attention = {"TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL": "1"}
    return seat.thread_limits | rocm_fused_attention


class TrialActor:
    def __init__(self, seat: Seat) -> None:
        from nightloop.training.hardware import Hardware
        from nightloop.training.probe import warm_up

        self._hardware = Hardware.take(seat.threads, seat.gpu)
        warm_up(self._hardware)

    def introduce(self) -> tuple[int, dict[str, Any]]:
        return os.getpid(), self._hardware.describe()

    def run(self, job: Job) -> Iterator[Progress | Outcome]:
        from nightloop.training.trial import run_trial

        yield from run_trial(job, self._hardware)


class CommandActor:
    def __init__(self, seat: Seat) -> None:
        self._hardware = {"device": seat.gpu_name or cpu_name(), "threads": seat.threads}

    def introduce(self) -> tuple[int, dict[str, Any]]:
        return os.getpid(), self._hardware

    def run(self, job: CommandJob) -> Iterator[Progress | Outcome]:
        yield from run_command(job)
