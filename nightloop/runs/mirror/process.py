"""Runs the mirror in a process of its own, since MLflow must never hold up the engine or slow a timed trial."""

import logging
import os
import pickle
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import IO

import psutil

from nightloop.runs.mirror import process_main
from nightloop.runs.mirror.client import describe_fault
from nightloop.runs.mirror.process_main import LOW_PRIORITY_OPTION, RETRY_SECONDS, STORE_REPLACED
from nightloop.runs.mirror.running import Curves, write_running
from nightloop.runs.workspace import Workspace
from nightloop.system.processes import NEW_GROUP

LAST_PASS_TRIES = 2
EXIT_WAIT_SECONDS = 1
"""How long a process that is told to end may take, before it is killed."""
READER_WAIT_SECONDS = 2
POLL_SECONDS = 0.02
CURVE_SECONDS = 5
"""The pause between two reports of the running trials' curves."""

_log = logging.getLogger(__name__)


class BackgroundMirror:
    """The engine's handle on the mirror's process. `process_main` describes what the two say to each other."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._process: psutil.Popen | None = None
        self._reader: threading.Thread | None = None
        self._started_at = -float(RETRY_SECONDS)
        self._next_curves_at = 0.0
        self.fault: str | None = None
        """Why MLflow is behind, as last heard."""
        self.heard = False
        """Whether anything is known of MLflow's state yet."""

    def keep_running(self) -> None:
        """Start the process if there is none, but no sooner than `RETRY_SECONDS` after the last start."""
        if self._is_running() or time.monotonic() - self._started_at <= RETRY_SECONDS:
            return
        if self._process and self._process.returncode != STORE_REPLACED:
            self._set_fault(f"its mirror ended with status {self._process.returncode}")
        try:
            self._start(low_priority=bool(self._workspace.config.budget.trial))
        except (psutil.Error, OSError) as error:
            self._set_fault(describe_fault(error))

    def show_running(self, curves: Curves) -> None:
        """Have these trials, and no others, shown as running. This is cheap enough to call at every turn."""
        if time.monotonic() >= self._next_curves_at:
            write_running(self._workspace, curves)
            self._next_curves_at = time.monotonic() + CURVE_SECONDS

    def catch_up(self, patience: float) -> str | None:
        """Have a last pass made, within `patience` seconds. Returns why MLflow is still behind, if it is.

        A process's priority cannot be raised again. So if the running one gets no CPU, a new one makes the pass.
        """
        deadline = time.monotonic() + patience
        for _ in range(LAST_PASS_TRIES):
            running = self._process if self._is_running() else None
            process = running or self._start()
            with suppress(OSError):  # it has just ended, and its status will say how
                os.write(process.stdin.fileno(), b"finish")
            _wait_for_exit(process, deadline, unless_starved=running is not None)
            self.close()
            if process.returncode == 0:
                return self.fault
            if time.monotonic() > deadline:
                self._set_fault(self.fault or f"it did not catch up within {patience} s")
                return self.fault
        self._set_fault(self.fault or f"its mirror ended with status {process.returncode}")
        return self.fault

    def close(self) -> None:
        """End the process. It gets a moment to finish the run that it is logging."""
        process = self._process
        if process:
            with suppress(OSError):  # it has ended already
                process.stdin.close()
            _wait_for_exit(process, time.monotonic() + EXIT_WAIT_SECONDS)
            if process.poll() is None:
                process.kill()
                process.wait()
        if self._reader:
            self._reader.join(READER_WAIT_SECONDS)
        self._process = None
        self._reader = None
        write_running(self._workspace, {})

    def _is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def _start(self, low_priority: bool = False) -> psutil.Popen:
        self.close()
        self._started_at = time.monotonic()
        command = [sys.executable, "-P", "-m", process_main.__name__]
        if low_priority:
            command.append(LOW_PRIORITY_OPTION)
        self._process = psutil.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            **NEW_GROUP,
        )
        reader = threading.Thread(target=self._read_reports, args=[self._process.stdout], daemon=True)
        reader.start()
        self._reader = reader  # only now, since a thread that has not started cannot be joined
        self._process.stdin.write(pickle.dumps(self._workspace).hex().encode() + b"\n")
        self._process.stdin.flush()
        return self._process

    def _read_reports(self, reports: IO[bytes]) -> None:
        with reports:
            for line in reports:
                self._set_fault(line.decode(errors="replace").strip() or None)

    def _set_fault(self, fault: str | None) -> None:
        if fault and fault != self.fault:
            _log.debug("MLflow is behind: %s", fault)
        self.fault = fault
        self.heard = True


def _wait_for_exit(process: psutil.Popen, deadline: float, unless_starved: bool = False) -> None:
    """Wait until the process ends or the deadline passes. With `unless_starved`, also until it is short of CPU."""
    with suppress(psutil.Error):  # it ended while we were looking
        began = time.monotonic()
        cpu_before = _cpu_seconds(process)
        while process.poll() is None and time.monotonic() < deadline:
            if unless_starved and _is_starved(process, time.monotonic() - began, _cpu_seconds(process) - cpu_before):
                return
            time.sleep(POLL_SECONDS)


def _is_starved(process: psutil.Popen, seconds: float, cpu_seconds: float) -> bool:
    """Whether it wants to compute, but after its first second has had less than half a core."""
    return cpu_seconds < (seconds - 1) / 2 and process.status() == psutil.STATUS_RUNNING


def _cpu_seconds(process: psutil.Process) -> float:
    """The CPU time of a process and its children. A Windows venv's python.exe only starts the real interpreter."""
    times = [member.cpu_times() for member in [process, *process.children()]]
    return sum(spent.user + spent.system for spent in times)
