"""The worker's side of a function's trials."""

import os
import socket
import uuid
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil

from nightloop.system.files import remove_folder
from nightloop.tasks.base import Event
from nightloop.tasks.command.job import CommandJob
from nightloop.tasks.command.runner import CommandRunner
from nightloop.tasks.command.trial import run_command
from nightloop.tasks.python.job import PythonJob
from nightloop.tasks.python.trial import FunctionTrial
from nightloop.tasks.python.warm_view import WarmViews
from nightloop.tasks.resources import WorkerResources

KEPT_VIEWS = 2
"""A verdict on submitted code goes back and forth between that and the champion's."""


class PythonRunner(CommandRunner):
    """Calls the user's function, which stays loaded between trials."""

    def __init__(self, resources: WorkerResources) -> None:
        super().__init__(resources)
        self._has_gpu = resources.gpu is not None
        self._core_limit = {"LOKY_MAX_CPU_COUNT": str(resources.threads)}
        """Without it, `n_jobs=-1` would start a process on every core of the machine, for every trial."""
        self._views: WarmViews | None = None

    def close(self) -> None:
        """End the interpreters. A worker need not call this, as they end with it."""
        if self._views:
            self._views.close()

    def _run_trial(self, job: CommandJob) -> Iterator[Event]:
        assert isinstance(job, PythonJob)
        if self._views is None:
            # An idle interpreter would keep its memory on the card.
            self._views = WarmViews(_own_folder_in(job.layers.parent), most=1 if self._has_gpu else KEPT_VIEWS)
        job = replace(job, environment={**self._core_limit, **job.environment})
        if self._is_remote:  # no engine is there to remove the layers
            job = replace(job, layers=self._views.folder / "layers")
        return run_command(job, partial(FunctionTrial, job, self._views, may_fork=not self._has_gpu))


def _own_folder_in(views: Path) -> Path:
    """Return a folder for this worker's views, after removing those of the workers that have ended."""
    prefix = f"warm-{socket.gethostname()}."  # nodes may share a home
    for folder in views.glob(f"{prefix}*"):
        pid, _, _ = folder.name.removeprefix(prefix).partition(".")
        if pid.isdigit() and not psutil.pid_exists(int(pid)):
            remove_folder(folder)
    return views / f"{prefix}{os.getpid()}.{uuid.uuid4().hex[:8]}"
