"""The worker's side of a command's trials."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from nightloop.system.cpu import cpu_name
from nightloop.tasks.base import Event
from nightloop.tasks.command.job import CommandJob
from nightloop.tasks.command.trial import run_command
from nightloop.tasks.file_chunks import FileChunk, chunks_of
from nightloop.tasks.resources import WorkerResources
from nightloop.training.job import Outcome

MOST_BYTES_SENT = 2**30
"""A node sends back this much of what one trial wrote, smallest files first. The rest stays there."""


class CommandRunner:
    """Runs the user's program. On a cluster's node it also sends back what the program wrote."""

    def __init__(self, resources: WorkerResources) -> None:
        self._is_remote = resources.remote
        self._hardware = {"device": _device_name(resources), "threads": resources.threads}

    def describe_hardware(self) -> dict[str, Any]:
        return self._hardware

    def run(self, job: CommandJob) -> Iterator[Event]:
        if not self._is_remote:
            yield from self._run_trial(job)
            return
        # The user's variables stay on their own machine, so here the program gets the node's.
        for event in self._run_trial(replace(job, environment={**os.environ, **job.environment})):
            if isinstance(event, Outcome):
                yield from send_back(job)
            yield event

    def _run_trial(self, job: CommandJob) -> Iterator[Event]:
        return run_command(job)


def _device_name(resources: WorkerResources) -> str:
    if resources.remote and resources.gpu is not None:
        from nightloop.training.gpu import gpu_names  # loads torch

        return next(iter(gpu_names().values()), "a GPU")
    return resources.gpu_name or cpu_name()


def send_back(job: CommandJob) -> Iterator[FileChunk]:
    """Read the trial's log and files in chunks, and remove from the node each one that has been sent."""
    top = job.log.parent
    written = [path for path in job.folder.rglob("*") if path.is_file() and not path.is_symlink()]
    fitting = _smallest_that_fit(written)
    left_behind = len(written) - len(fitting)
    if left_behind:
        with job.log.open("a", encoding="utf-8") as log:
            log.write(f"\n[{left_behind} files were too large to send back, and stay on the node in {job.folder}]\n")

    records = [path for path in job.output_paths if path.is_file()]
    for path in records + fitting:
        yield from chunks_of(path, name=path.relative_to(top).as_posix())
        path.unlink()
    if not left_behind:
        shutil.rmtree(top, ignore_errors=True)


def _smallest_that_fit(files: list[Path]) -> list[Path]:
    fitting = []
    total = 0
    for path in sorted(files, key=lambda path: path.stat().st_size):
        total += path.stat().st_size
        if total > MOST_BYTES_SENT:
            break
        fitting.append(path)
    return fitting
