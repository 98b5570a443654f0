"""Keeping the machine from idling to sleep. A closed lid, or a suspend that the user asks for, still works."""

import ctypes
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from nightloop.reaper import keeping

REFUSAL_SECONDS = 0.5
_CONTINUOUS, _SYSTEM_REQUIRED = 0x80000000, 0x1
_INHIBITORS = (
    ["caffeinate", "-i"],
    ["systemd-inhibit", "--what=idle", "--who=nightloop", "--why=A search is training", "sleep", "infinity"],
)


@contextmanager
def staying_awake(complain: Callable[[str], None]) -> Iterator[None]:
    with ExitStack() as stack:
        if sys.platform == "win32":
            ctypes.windll.kernel32.SetThreadExecutionState(_CONTINUOUS | _SYSTEM_REQUIRED)
            stack.callback(ctypes.windll.kernel32.SetThreadExecutionState, _CONTINUOUS)
        elif command := next((one for one in _INHIBITORS if shutil.which(one[0])), None):
            keeper = stack.enter_context(keeping(command, os.environ, stdin=subprocess.DEVNULL))
            with suppress(subprocess.TimeoutExpired):
                keeper.wait(REFUSAL_SECONDS)
                complain(f"{command[0]} refused, so the machine may idle to sleep")
        else:
            complain("there is no systemd-inhibit, so the machine may idle to sleep")
        yield
