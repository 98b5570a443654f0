"""Keeping the machine from idling to sleep. A closed lid, or a suspend that the user asks for, still works."""

import ctypes
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from nightloop.reaper import keeping

_CONTINUOUS, _SYSTEM_REQUIRED = 0x80000000, 0x1
_INHIBITORS = (
    ["caffeinate", "-i"],
    ["systemd-inhibit", "--what=idle", "--who=nightloop", "--why=A search is training", "sleep", "infinity"],
)


@contextmanager
def staying_awake() -> Iterator[None]:
    with ExitStack() as stack:
        if sys.platform == "win32":
            ctypes.windll.kernel32.SetThreadExecutionState(_CONTINUOUS | _SYSTEM_REQUIRED)
            stack.callback(ctypes.windll.kernel32.SetThreadExecutionState, _CONTINUOUS)
        elif command := next((one for one in _INHIBITORS if shutil.which(one[0])), None):
            stack.enter_context(keeping(command, os.environ, stdin=subprocess.DEVNULL))
        yield
