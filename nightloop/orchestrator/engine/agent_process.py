"""Runs the built-in agent in a process of its own, since a slow model must never hold up the engine."""

import json
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import IO

from nightloop.agent.access import agent_key
from nightloop.agent.activity import Activity, Phase
from nightloop.agent.limits import bar_to_a_round
from nightloop.errors import InputError
from nightloop.orchestrator.engine.engine import AgentOutlook, Engine
from nightloop.orchestrator.engine.notify import Event, Notifier
from nightloop.runs import switch as switches
from nightloop.runs.ledger.ledger import Ledger
from nightloop.runs.workspace import Workspace
from nightloop.system.processes import keeping

CRASHES_TO_STOP = 3
FAILURES_TO_NOTIFY = 3
REST_SECONDS = 10
"""A tuner that has nothing promising may rest for so long while the model writes, and then fills the workers again."""
UNREACHABLE_SECONDS = 15
"""A run with nothing else to do waits so long for an endpoint that has never taken a connection."""
_COMMAND = [sys.executable, "-P", "-m", "nightloop.orchestrator.agent"]

_Heard = queue.SimpleQueue[Activity | str]
"""What one process has told, and then its last words if it has ended."""


@dataclass(kw_only=True)
class _Outage:
    """Requests that have failed in a row."""

    began: float
    phase: Phase
    failures: int = 0


class AgentProcess:
    """The engine's handle on the agent. It does nothing unless `loop.agent` names an endpoint and `wanted` is set.

    Make it before the key is withheld from the environment.
    """

    def __init__(
        self, workspace: Workspace, ledger: Ledger, tell: Callable[[str], None], notifier: Notifier, wanted: bool
    ) -> None:
        self._workspace = workspace
        self._ledger = ledger
        self._tell = tell
        self._notifier = notifier
        self._is_wanted = wanted and workspace.config.loop.chat_agent is not None
        self._is_in_the_loop = switches.read(workspace.root).enabled
        self._key = ""
        self._stack = ExitStack()
        self._heard: _Heard | None = None
        """None while there is no process."""
        self._crashes = 0
        self._activity = Activity(Phase.FINISHED, "")
        self._activity_began = 0.0
        self._outage: _Outage | None = None
        self._notified: set[Phase] = set()
        """The troubles that `loop.notify` has been told of since the agent last worked."""
        if self._is_wanted:
            self._take(self._first_activity())

    def inform(self, engine: Engine) -> None:
        """Let the engine know what it may expect of the agent."""
        if self._is_wanted:
            engine.built_in_agent = self._outlook()
            engine.agent_is_active = self._is_about_to_submit()

    def tend(self) -> None:
        """Pass on what the agent has told, and start it if that is due. This never waits for it."""
        while self._heard and not self._heard.empty():
            heard = self._heard.get()
            if isinstance(heard, Activity):
                self._take(heard)
            else:
                self._note_the_end(last_words=heard)
        if self._is_woken():
            self.close()
            self._crashes = 0
            self._take(self._first_activity())
        if self._heard is None and not self._activity.phase.is_final:
            self._start()

    def close(self) -> None:
        """End the process. A request that is on its way stays on record."""
        self._stack.close()
        self._heard = None

    def _outlook(self) -> AgentOutlook:
        """The loop waits out any outage, and a run in the foreground does not."""
        if self._activity.phase.is_final:
            return AgentOutlook(is_worth_waiting_for=False, trouble=self._activity.text)
        outage = self._outage
        if outage and not self._is_in_the_loop:
            patience = self._workspace.config.loop.deadline
            if outage.phase is Phase.UNREACHABLE:
                patience = UNREACHABLE_SECONDS
            if time.monotonic() - outage.began > patience:
                return AgentOutlook(is_worth_waiting_for=False, trouble="gets no answer from its endpoint")
        return AgentOutlook(is_worth_waiting_for=True, trouble="")

    def _is_about_to_submit(self) -> bool:
        """Whether trials are worth saving for it."""
        if self._activity.phase is Phase.ASKING:
            return self._outage is None and time.time() - self._activity_began < REST_SECONDS
        return self._activity.phase in (Phase.WAITING, Phase.ANSWERED)

    def _is_woken(self) -> bool:
        """Whether the loop has ticked since a fault held the agent back. `resume` makes it tick."""
        phase = self._activity.phase
        is_held_back = phase is Phase.STOPPED or phase.is_an_outage
        if not (is_held_back and self._is_in_the_loop):
            return False
        return switches.read(self._workspace.root).last_tick > self._activity_began

    def _first_activity(self) -> Activity:
        limit = bar_to_a_round(self._workspace.config.loop, self._ledger.agent_usage())
        if limit:
            return Activity(Phase.FINISHED, f"stopped: {limit}", is_news=True)
        try:
            self._key = self._key or agent_key(self._workspace)
        except InputError as error:  # after a reboot, the search goes on without the agent
            return Activity(Phase.STOPPED, f"stopped: {str(error).removesuffix('.')}", is_news=True)
        return Activity(Phase.WAITING, "starting")

    def _start(self) -> None:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = self._stack.enter_context(keeping(_COMMAND, os.environ, **pipes))
        self._heard = _Heard()
        orders = pickle.dumps((self._workspace, self._key))
        arguments = [orders, process.stdin, process.stdout, self._heard]
        threading.Thread(target=_converse, args=arguments, daemon=True).start()

    def _note_the_end(self, last_words: str) -> None:
        self.close()
        if self._activity.phase.is_final:
            return
        self._crashes += 1
        if self._crashes < CRASHES_TO_STOP:
            self._take(Activity(Phase.WAITING, f"its process ended, and starts again: {last_words}", is_news=True))
        else:
            self._take(Activity(Phase.STOPPED, f"stopped: its process keeps ending: {last_words}", is_news=True))

    def _take(self, activity: Activity) -> None:
        """Remember an activity, store it for `status`, and tell whoever should hear of it."""
        phase = activity.phase
        text = "".join(filter(str.isprintable, " ".join(activity.text.split())))  # a model's words reach a terminal
        self._activity = activity._replace(text=text)
        self._activity_began = time.time()
        self._ledger.update_metadata(agent_activity={"phase": phase, "text": text})
        if activity.is_news:
            self._tell(f"Agent: {text}")

        if phase.is_an_outage:
            self._outage = self._outage or _Outage(began=time.monotonic(), phase=phase)
            self._outage.phase = phase
            self._outage.failures += 1
        elif phase is Phase.ANSWERED:
            self._outage = None
            self._notified.clear()
        has_failed_often = phase.is_an_outage and self._outage and self._outage.failures >= FAILURES_TO_NOTIFY
        if (has_failed_often or phase is Phase.STOPPED) and phase not in self._notified:
            self._notified.add(phase)
            self._notifier.send(Event.STUCK, f"Agent: {text}.")


def _converse(orders: bytes, stdin: IO[bytes], stdout: IO[bytes], heard: _Heard) -> None:
    """Hand a process its workspace and its key, and listen to it until it ends."""
    last_words = "it was killed"
    with suppress(OSError, ValueError), stdin:  # it may have ended already
        stdin.write(orders)
    with suppress(OSError, ValueError):  # we may have closed its pipe
        for line in stdout:
            if line.startswith(b'{"phase"'):
                phase, text, is_news = json.loads(line).values()
                heard.put(Activity(Phase(phase), text, is_news))
            else:
                last_words = line.decode(errors="replace").strip()
    heard.put(last_words)
