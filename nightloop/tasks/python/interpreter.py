"""The worker's side of the process that holds the user's function. That process runs `interpreter_main`."""

import json
import pickle
import queue
import secrets
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from typing import Any

from nightloop.runs.capped_log import Sink, drain
from nightloop.system.processes import keeping
from nightloop.tasks.command.isolation.project_view import ProjectView
from nightloop.tasks.python import interpreter_main
from nightloop.tasks.python.interpreter_main import Reply

LAST_OUTPUT_SECONDS = 5
"""How long to wait for the pipe to close, once the process has ended."""


class Interpreter:
    """A Python that runs in a project view, and answers requests. What it prints goes to `to_log`."""

    def __init__(self, view: ProjectView, environment: dict[str, str], to_log: Sink) -> None:
        self.to_log = to_log
        self.has_ended = False
        self._marker = secrets.token_hex(16).encode()
        self._unread = b""
        self._replies: queue.SimpleQueue[Reply] = queue.SimpleQueue()

        words = [sys.executable, "-P", interpreter_main.__file__, self._marker.decode()]
        launch = view.launch([view.redirect(word) for word in words], environment)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "bufsize": 0}
        self._stack = ExitStack()
        self._keeper = self._stack.enter_context(
            keeping(launch.command, launch.environment, cwd=launch.folder, **pipes)
        )
        self._reader = drain(self._keeper.stdout, self._read)

    def ask(self, method: str, **arguments: Any) -> None:
        """Send a request, without waiting for it to be read: it may hold all of a notebook's data."""
        request = pickle.dumps((method, arguments))
        threading.Thread(target=self._write, args=[request], daemon=True).start()

    def reply(self, seconds: float) -> Reply | None:
        """Return the next reply, or None if none comes in that time. If the process ends, that gives its `status`."""
        try:
            return self._replies.get(timeout=seconds)
        except queue.Empty:
            return None

    def end(self) -> None:
        """Kill it, with all that it has started, and pass on the last that it printed."""
        self._keeper.end()
        self._reader.join(LAST_OUTPUT_SECONDS)
        self._stack.close()

    def _write(self, request: bytes) -> None:
        assert self._keeper.stdin
        unsent = memoryview(request)
        with suppress(OSError, ValueError):  # it has ended, which its reply will say
            while unsent:
                unsent = unsent[self._keeper.stdin.write(unsent) :]

    def _read(self, piece: bytes) -> None:
        """Sort the next piece of the pipe into replies and what was printed."""
        if not piece:
            self._log(self._unread)
            self.has_ended = True
            self._replies.put({"status": self._keeper.wait()})
            return
        self._unread += piece
        while self._marker in self._unread:
            printed, _, rest = self._unread.partition(self._marker)
            line, newline, later = rest.partition(b"\n")
            if not newline:
                return
            self._log(printed)
            self._unread = later
            self._replies.put(json.loads(line))
        may_begin_a_marker = len(self._marker) - 1
        self._log(self._unread[:-may_begin_a_marker])
        self._unread = self._unread[-may_begin_a_marker:]

    def _log(self, printed: bytes) -> None:
        if printed:  # an empty piece would end the stream
            self.to_log(printed)
