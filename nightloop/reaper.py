"""Ends what we started, however we end. Ours are the processes that inherited our mark, and their descendants.

Run as a program it is the small process that outlives its starter, even after `kill -9`, to do that.
"""

import ctypes
import os
import secrets
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psutil

ENGINE_MARK, TRIAL_MARK = "NIGHTLOOP_STARTED_BY", "NIGHTLOOP_KEPT_BY"
PATIENCE_SECONDS = 10
_PROGRAM = [sys.executable, "-P", __file__]
_PR_SET_CHILD_SUBREAPER = 36


@contextmanager
def reaping(*scratch_folders: str) -> Iterator[None]:
    """No process that is started inside this block outlives it. Left alone, Ray's agents would, by a minute."""
    mark = secrets.token_hex(16)
    command = [*_PROGRAM, "reap", mark, *scratch_folders]
    with subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0):  # spared what is sent to our group
        os.environ.update({ENGINE_MARK: mark, "SPT_NOENV": "1"})  # or Ray would overwrite it with a process title
        try:
            yield
        finally:
            del os.environ[ENGINE_MARK]


@contextmanager
def keeping(command: Sequence[str], env: Mapping[str, str], **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """Runs `command` under a keeper, which exits as it does. Nothing that it starts outlives it, the block, or us."""
    marks = {ENGINE_MARK: os.environ.get(ENGINE_MARK, ""), TRIAL_MARK: secrets.token_hex(16)}
    arguments = [*_PROGRAM, "keep", str(os.getpid()), *command]
    with subprocess.Popen(arguments, env={**env, **marks}, process_group=0, **options) as keeper:
        try:
            yield keeper
        finally:
            _end(TRIAL_MARK, marks[TRIAL_MARK])


def _end(variable: str, mark: str) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS  # one that is stuck in a driver cannot be killed
    while (processes := _ours(variable, mark)) and time.monotonic() < deadline:
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.01)


def _ours(variable: str, mark: str) -> list[psutil.Process]:
    """Youngest first, so that a keeper is there to the last to adopt orphans."""
    # On Windows the starter shows the mark too. It is older than we are, and all that it started is younger.
    myself, found = psutil.Process(), set[psutil.Process]()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            marked = process.create_time() >= myself.create_time() and process.environ().get(variable) == mark
            if marked and process not in found:
                found |= {process, *process.children(recursive=True)}
    return sorted(filter(is_alive, found - {myself}), key=psutil.Process.create_time, reverse=True)


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _reap(mark: str, *scratch_folders: str) -> int:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.stdin.read()  # the system closes it, however the starter ends
    _end(ENGINE_MARK, mark)
    for folder in scratch_folders:
        shutil.rmtree(folder, ignore_errors=True)
    return 0


def _keep(starter: str, *command: str) -> int:
    if sys.platform == "linux":  # then a daemon that drops the mark is still our descendant
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        child = subprocess.Popen(command, process_group=0)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    while child.poll() is None and getattr(psutil.Process().parent(), "pid", None) == int(starter):
        with suppress(subprocess.TimeoutExpired):
            child.wait(0.1)
    _end(TRIAL_MARK, os.environ[TRIAL_MARK])
    status = child.wait()
    return status if status >= 0 else 128 - status  # a signal, as a shell reports it


if __name__ == "__main__":
    sys.exit((_reap if sys.argv[1] == "reap" else _keep)(*sys.argv[2:]))
