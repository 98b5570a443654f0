"""Cleans up after Ray however the engine ends. Left alone, Ray's agents outlive a killed engine by a minute.

Run as a program, it waits for its standard input to close, which the system does even on `kill -9`. Then it ends
the processes that inherited the engine's mark, and removes Ray's folder.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

MARK = "NIGHTLOOP_RAY_FOLDER"


@contextmanager
def reaping(folder: str) -> Iterator[None]:
    """No process that is started inside this block outlives it."""
    # In a process group of its own, the reaper is spared the terminal's Ctrl-C.
    with subprocess.Popen([sys.executable, "-P", __file__, folder], stdin=subprocess.PIPE, process_group=0):
        os.environ.update({MARK: folder, "SPT_NOENV": "1"})  # or Ray would overwrite the mark with a process title
        try:
            yield
        finally:
            del os.environ[MARK]


def _marked(folder: str) -> list[psutil.Process]:
    # On Windows the engine shows the mark too. It is older than the reaper, and all that Ray starts is younger.
    born = psutil.Process().create_time()
    return [
        process
        for process in psutil.process_iter(["environ", "create_time"])
        if (process.info["environ"] or {}).get(MARK) == folder and process.info["create_time"] >= born
    ]


def _reap(folder: str) -> None:
    sys.stdin.read()
    while processes := _marked(folder):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=0.1)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _reap(sys.argv[1])
