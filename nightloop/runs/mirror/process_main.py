"""The program of the mirror's process. It makes one pass after another, each of which brings MLflow up to date.

The engine writes the workspace to its standard input, as one line. Anything more there asks for a last pass, and the
end of the input stops it. After each pass it prints one line: why MLflow is behind, or nothing.
"""

import os
import pickle
import sys
import threading
import time
from contextlib import suppress
from typing import IO

import psutil

from nightloop.runs.ledger.ledger import Ledger, open_ledger
from nightloop.runs.mirror.client import describe_fault
from nightloop.runs.mirror.running import read_running
from nightloop.runs.mirror.trials import Mirror, mirror_lock
from nightloop.runs.workspace import Workspace

PASS_SECONDS = 2
"""The shortest pause between two passes."""
REST_FOR_WORK = 20
"""After a pass it rests this many times the CPU time that it took. Each ranks the whole search, however long."""
LONGEST_REST_SECONDS = 20
RETRY_SECONDS = 15
"""The pause after a fault."""
RUN_WAIT_SECONDS = 2
"""When the engine has gone, the runs that are being logged may take so long to finish."""
LOW_PRIORITY_OPTION = "--low-priority"
LOW_PRIORITY = getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", 10)
"""Beside a busy worker it gets a tenth of a core at most, and after its start it needs far less."""
STORE_REPLACED = 75
"""The exit status that asks for a new process. MLflow keeps its connections, so only that can open a new file."""


class _Passes:
    """Makes passes into one MLflow store, and notices when that store's file is replaced."""

    def __init__(self, workspace: Workspace, ledger: Ledger, logging_a_run: threading.Lock) -> None:
        self._workspace = workspace
        self._ledger = ledger
        self._logging_a_run = logging_a_run
        self._mirror: Mirror | None = None
        self._opened_inode: int | None = None
        self.rest_seconds: float = PASS_SECONDS

    @property
    def shows_running(self) -> bool:
        mirror = self._mirror
        return mirror is not None and mirror.shows_running

    def make_pass(self, is_last: bool) -> str | None:
        """Bring MLflow up to date. Returns why it is behind, if it is. After the last, no trial is running."""
        if self._opened_inode not in (None, self._present_inode()):
            return None
        try:
            self._mirror = self._mirror or Mirror(self._workspace, self._ledger)
            self._remember_inode()
            cpu_before = time.process_time()
            fault = self._mirror.catch_up({} if is_last else read_running(self._workspace), self._logging_a_run)
            rest = REST_FOR_WORK * (time.process_time() - cpu_before)
            self.rest_seconds = min(max(PASS_SECONDS, rest), LONGEST_REST_SECONDS)
            return fault
        except Exception as error:
            self._mirror = None  # a request that failed may still have arrived, so the next pass asks what is there
            self._remember_inode()
            return describe_fault(error)

    def is_store_replaced(self) -> bool:
        if self._workspace.config.tracking_uri:
            return False
        if self._opened_inode is None:  # it was deleted while it was being made
            return True
        return self._opened_inode != self._present_inode()

    def _remember_inode(self) -> None:
        self._opened_inode = self._opened_inode or self._present_inode()

    def _present_inode(self) -> int | None:
        """What identifies the file of the workspace's own store, if it has one."""
        if self._workspace.config.tracking_uri:
            return None
        try:
            return self._workspace.mlflow.stat().st_ino
        except OSError:
            return None


def _serve(workspace: Workspace, from_engine: IO[bytes]) -> int:
    """Make passes until the last, and return the process's exit status."""
    finish_requested = threading.Event()
    shows_running = threading.Event()
    logging_a_run = threading.Lock()
    arguments = [from_engine, finish_requested, shows_running, logging_a_run]
    threading.Thread(target=_listen, args=arguments, daemon=True).start()
    with mirror_lock(workspace), open_ledger(workspace.ledger) as ledger:
        passes = _Passes(workspace, ledger, logging_a_run)
        while True:
            is_last_pass = finish_requested.is_set()
            fault = passes.make_pass(is_last_pass)
            if passes.shows_running:
                shows_running.set()
            else:
                shows_running.clear()
            is_replaced = passes.is_store_replaced()
            if is_last_pass or not is_replaced:  # a deleted store is no fault: the next process makes it again
                os.write(1, f"{fault or ''}\n".encode(errors="replace"))
            if is_replaced:
                return STORE_REPLACED
            if is_last_pass:
                return 0
            finish_requested.wait(RETRY_SECONDS if fault else passes.rest_seconds)


def _listen(
    from_engine: IO[bytes],
    finish_requested: threading.Event,
    shows_running: threading.Event,
    logging_a_run: threading.Lock,
) -> None:
    while from_engine.read(1):
        finish_requested.set()
    # The engine has gone, or has stopped waiting.
    if shows_running.is_set():  # a last pass takes those trials' runs away
        finish_requested.set()
        time.sleep(RUN_WAIT_SECONDS)
    else:
        logging_a_run.acquire(timeout=RUN_WAIT_SECONDS)
    os._exit(1)


def _main() -> None:
    if LOW_PRIORITY_OPTION in sys.argv:
        with suppress(psutil.Error, OSError):  # its priority is lower already, and may not be raised
            psutil.Process().nice(LOW_PRIORITY)
    # On Windows, numpy cannot load while a thread waits on standard input.
    from_engine = os.fdopen(os.dup(0), "rb", buffering=0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    workspace = pickle.loads(bytes.fromhex(from_engine.readline().decode()))
    os._exit(_serve(workspace, from_engine))


if __name__ == "__main__":
    _main()
