"""Ending the processes that we started, however we ourselves end.

A mark is a random value in an environment variable. The processes that inherited our mark are ours, and so are their
descendants. No other process is touched.

This file is also run as a small program, which outlives its starter even after `kill -9`. As the *reaper* it ends all
that an engine started. As a *keeper* it runs one command, and ends all that the command started. It is started for
every trial, so it imports little.
"""

import ctypes
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psutil

ENGINE_MARK = "NIGHTLOOP_STARTED_BY"
TRIAL_MARK = "NIGHTLOOP_KEPT_BY"
KILL_SECONDS = 10
"""How long we go on trying to kill. A process that is stuck in a driver cannot be killed."""
_KILL_RETRY_SECONDS = 0.01
_STARTER_CHECK_SECONDS = 0.1

# A keeper exits with the statuses that a shell uses.
_CANNOT_RUN_STATUS = 127
_SIGNAL_STATUS = 128
"""A command that a signal ended has this status plus the signal's number."""

_PROGRAM = [sys.executable, "-P", __file__]
_PR_SET_CHILD_SUBREAPER = 36

# Options for Popen. In its own group a process is spared our Ctrl-C; in its own session, our terminal's closing too.
NEW_GROUP: dict[str, Any] = {"process_group": 0}
NEW_SESSION: dict[str, Any] = {"start_new_session": True}
if sys.platform == "win32":  # a hidden console does both, and keeps the process's own children from opening windows
    NEW_GROUP = NEW_SESSION = {"creationflags": subprocess.CREATE_NO_WINDOW}


@contextmanager
def reaping(*scratch_folders: str) -> Iterator[None]:
    """Make sure that no process started inside the block outlives it, and then remove the scratch folders.

    Left alone, Ray's agents would outlive it by a minute.
    """
    mark = secrets.token_hex(16)
    command = [*_PROGRAM, "reap", mark, *scratch_folders]
    reaper = subprocess.Popen(command, stdin=subprocess.PIPE, **NEW_GROUP)
    os.environ[ENGINE_MARK] = mark
    os.environ["SPT_NOENV"] = "1"  # or Ray would overwrite the mark with a process title
    try:
        yield
    finally:
        del os.environ[ENGINE_MARK]
        reaper.communicate()
        if any(map(os.path.exists, scratch_folders)):
            _reap_at_our_exit(command)


def _reap_at_our_exit(command: list[str]) -> None:
    """Start a second reaper, which acts when we exit. Windows cannot delete a file that we have open, as Ray's log."""
    read_end, _write_end = os.pipe()  # only our exit closes the write end
    silent: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    subprocess.Popen(command, stdin=read_end, cwd=tempfile.gettempdir(), **silent, **NEW_GROUP)
    os.close(read_end)


class Keeper(subprocess.Popen[bytes]):
    """The process that a command runs under. It exits as the command does."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], **options: Any) -> None:
        self._mark = secrets.token_hex(16)
        marks = {ENGINE_MARK: os.environ.get(ENGINE_MARK, ""), TRIAL_MARK: self._mark}
        arguments = [*_PROGRAM, "keep", str(os.getpid()), *command]
        super().__init__(arguments, env={**env, **marks}, **NEW_GROUP, **options)

    def end(self) -> None:
        """Kill the keeper, and all that the command started."""
        _kill_marked(TRIAL_MARK, self._mark)


@contextmanager
def keeping(command: Sequence[str], env: Mapping[str, str], **options: Any) -> Iterator[Keeper]:
    """Run a command under a keeper. Nothing that the command starts outlives the command, the block or us."""
    with Keeper(command, env, **options) as keeper:
        try:
            yield keeper
        finally:
            keeper.end()
            if keeper.stdin:
                with suppress(OSError):  # the command may not have read it all
                    keeper.stdin.close()


def killing_signal(status: int) -> str | None:
    """Return the name of the signal that ended a command, given its keeper's exit status, or None if none did."""
    try:
        return signal.Signals(status - _SIGNAL_STATUS).name
    except ValueError:
        return None


def ask_to_stop(process: psutil.Process) -> None:
    """Send SIGTERM. Windows has nothing gentler than a kill, so there the process must learn of it another way."""
    if sys.platform != "win32":
        process.terminate()


def is_alive(process: psutil.Process) -> bool:
    """Return whether a process still runs. A zombie does not."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _kill_marked(variable: str, mark: str, spared: Sequence[psutil.Process] = ()) -> None:
    """Kill the marked processes, again and again until none is left, since they may start more meanwhile."""
    deadline = time.monotonic() + KILL_SECONDS
    while processes := _find_marked(variable, mark, spared):
        if time.monotonic() >= deadline:
            _kill_each(processes)
            return
        # A keeper stays to the last, since it adopts any daemon that was started too late to be found.
        others = [process for process in processes if not _is_keeper(process)]
        _kill_each(others or processes)
        time.sleep(_KILL_RETRY_SECONDS)


def _kill_each(processes: Sequence[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):  # it has just ended
            process.kill()


def _is_keeper(process: psutil.Process) -> bool:
    try:
        return {__file__, "keep"} <= set(process.cmdline())
    except (psutil.Error, OSError):
        return False


def _find_marked(variable: str, mark: str, spared: Sequence[psutil.Process] = ()) -> list[psutil.Process]:
    """Return the living processes that have the mark, and their descendants, except this one.

    The youngest comes first.
    """
    myself = psutil.Process()
    found: set[psutil.Process] = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):  # Windows has processes that cannot be read at all
            # On Windows the starter shows the mark too. It is older than we are, and all that it started is younger.
            is_younger = process.create_time() >= myself.create_time()
            is_marked = is_younger and process.environ().get(variable) == mark
            if is_marked and process not in found:
                found |= {process, *process.children(recursive=True)}
    living = filter(is_alive, found - {myself, *spared})
    return sorted(living, key=psutil.Process.create_time, reverse=True)


def _run_reaper(mark: str, *scratch_folders: str) -> int:
    """Wait for the starter to end, and then remove its processes and its scratch folders."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.stdin.read()  # the system closes it, however the starter ends
    _kill_marked(ENGINE_MARK, mark)
    for folder in scratch_folders:
        shutil.rmtree(folder, ignore_errors=True)
    return 0


def _run_keeper(starter_pid: str, *command: str) -> int:
    """Run a command until it or the starter ends, kill all that it started, and return its status."""
    if sys.platform == "linux":  # then a daemon that drops the mark is still our descendant
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    starter = _find_ancestor(int(starter_pid))
    mark = os.environ[TRIAL_MARK]
    spared = _find_marked(TRIAL_MARK, mark)  # on Windows, our console and the venv's python.exe that started us
    try:
        child = _start(command)
    except (OSError, ValueError) as error:
        print(f"cannot run {command[0]}: {getattr(error, 'strerror', error)}", file=sys.stderr)
        return _CANNOT_RUN_STATUS

    while child.poll() is None and starter and is_alive(starter):
        with suppress(subprocess.TimeoutExpired):
            child.wait(_STARTER_CHECK_SECONDS)
    _kill_marked(TRIAL_MARK, mark, spared)

    status = child.wait()
    if status < 0:
        signal_number = -status
        return _SIGNAL_STATUS + signal_number
    return ctypes.c_int32(status).value  # a Windows status such as 0xC0000005 is too large for `exit`


def _find_ancestor(pid: int) -> psutil.Process | None:
    """Return our ancestor that has this id, or None if it has ended already."""
    process: psutil.Process | None = psutil.Process()
    try:
        while process and process.pid != pid:
            process = process.parent()
    except psutil.Error:
        return None
    return process


def _start(command: Sequence[str]) -> "subprocess.Popen[bytes]":
    if sys.platform == "win32":
        from nightloop.system.programs import start_on_windows

        return start_on_windows(command)
    return subprocess.Popen(command, process_group=0)


def _main(action: str, *arguments: str) -> int:
    if action == "reap":
        return _run_reaper(*arguments)
    return _run_keeper(*arguments)


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
