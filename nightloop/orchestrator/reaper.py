"""Ends what we started, however we end. Left alone, Ray's agents outlive a killed engine by a minute.

Run as a program, it waits for its standard input to close, which the system does even on `kill -9`. Then it ends
the processes that inherited its starter's mark, and removes their scratch folder.
"""

import os
import secrets
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

MARK = "NIGHTLOOP_STARTED_BY"


@contextmanager
def reaping(*scratch_folders: str) -> Iterator[None]:
    """No process that is started inside this block outlives it."""
    mark = secrets.token_hex(16)
    command = [sys.executable, "-P", __file__, mark, *scratch_folders]
    with subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0):  # spared what is sent to our group
        os.environ.update({MARK: mark, "SPT_NOENV": "1"})  # or Ray would overwrite the mark with a process title
        try:
            yield
        finally:
            del os.environ[MARK]


def _marked(mark: str) -> list[psutil.Process]:
    # On Windows the starter shows the mark too. It is older than the reaper, and all that it started is younger.
    born = psutil.Process().create_time()
    return [
        process
        for process in psutil.process_iter(["environ", "create_time"])
        if (process.info["environ"] or {}).get(MARK) == mark and process.info["create_time"] >= born
    ]


def _reap(mark: str, *scratch_folders: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.stdin.read()
    while processes := _marked(mark):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=0.1)
    for folder in scratch_folders:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _reap(*sys.argv[1:])
