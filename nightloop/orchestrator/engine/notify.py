"""`loop.notify`: the user's program is told of a promotion, of the end, and of a loop that is stuck."""

import json
import logging
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from enum import StrEnum
from typing import Any

from nightloop.errors import NightloopError
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Ruling
from nightloop.runs.views.format import describe_verdict
from nightloop.runs.views.leaderboard import row_of
from nightloop.runs.views.read import read_search
from nightloop.runs.workspace import Workspace
from nightloop.system.processes import keeping

DEADLINE_SECONDS = 30

_log = logging.getLogger(__name__)


class Event(StrEnum):
    """What the program is told of."""

    PROMOTION = "promotion"
    END = "end"
    STUCK = "stuck"


class Notifier:
    """Runs the program for one event after another, in the background. Its failure is logged, and stops nothing."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._command = workspace.config.loop.notify
        self._sender = ThreadPoolExecutor(max_workers=1)
        self._verdicts_seen: int | None = None

    def watch(self, history: History) -> None:
        """Tell of each promotion since the first call."""
        if self._verdicts_seen is not None:
            for verdict in history.verdicts[self._verdicts_seen : history.rulings]:
                if verdict.ruling is Ruling.BETTER:
                    self.send(Event.PROMOTION, describe_verdict(history, verdict), history)
        self._verdicts_seen = history.rulings

    def send(self, event: Event, message: str, history: History | None = None) -> None:
        """Queue an event. Without a history, the ledger's is read."""
        if not self._command:
            return
        notice = {
            "event": event,
            "message": message,
            "search": self._workspace.config.name,
            "folder": str(self._workspace.root),
            **_standing(self._workspace, history),
        }
        self._sender.submit(self._run, json.dumps(notice).encode() + b"\n")

    def close(self) -> None:
        """Wait until every event has been sent."""
        self._sender.shutdown()

    def _run(self, notice: bytes) -> None:
        # Its output is dropped, since a webhook's address in it would be a secret in our log.
        streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        try:
            with keeping(self._command, os.environ, cwd=self._workspace.root, **streams) as program:
                program.communicate(notice, timeout=DEADLINE_SECONDS)
        except subprocess.TimeoutExpired:
            _log.warning("loop.notify: %s was ended after %s s.", self._command[0], DEADLINE_SECONDS)
        except OSError as error:
            _log.warning("loop.notify: %s could not be run: %s.", self._command[0], error.strerror)
        else:
            if program.returncode:
                _log.warning("loop.notify: %s failed, with exit status %s.", self._command[0], program.returncode)


def notify(workspace: Workspace, event: Event, message: str) -> None:
    """Send one event, and wait until the program has taken it."""
    notifier = Notifier(workspace)
    notifier.send(event, message)
    notifier.close()


def _standing(workspace: Workspace, history: History | None) -> dict[str, Any]:
    """How many trials have run, and who is champion."""
    try:
        history = history or read_search(workspace).history
    except NightloopError:  # a damaged ledger may be the very thing to tell of
        return {"trials": None, "champion": None}
    candidate = history.champion()
    row = candidate and row_of(history, candidate)
    champion = None
    if candidate and row:
        champion = {"id": candidate.id, "name": candidate.name, "score": row.score, "params": candidate.params}
    return {"trials": history.finished, "champion": champion}
