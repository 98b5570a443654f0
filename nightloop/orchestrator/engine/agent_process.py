"""Runs the built-in agent in a process of its own, since a slow model must never hold up the engine."""

import json
import math
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import IO

from nightloop.agent.access import agent_key
from nightloop.agent.activity import Activity, Phase
from nightloop.agent.limits import bar_to_a_round
from nightloop.errors import InputError
from nightloop.orchestrator.engine.engine import AgentOutlook, Engine
from nightloop.runs import switch as switches
from nightloop.runs.ledger.ledger import Ledger
from nightloop.runs.workspace import Workspace
from nightloop.system.processes import keeping

CRASHES_TO_STOP = 3
REST_SECONDS = 10
"""A tuner that has nothing promising may rest for so long while the model writes, and then fills the workers again."""
UNREACHABLE_SECONDS = 15
"""A run with nothing else to do waits so long for an endpoint that has never taken a connection."""
_COMMAND = [sys.executable, "-P", "-m", "nightloop.orchestrator.agent"]


class AgentProcess:
    """The engine's handle on the agent. It does nothing unless `loop.agent` names an endpoint and `wanted` is set.

    Make it before the key is withheld from the environment.
    """

    def __init__(self, workspace: Workspace, ledger: Ledger, tell: Callable[[str], None], wanted: bool) -> None:
        self._workspace = workspace
        self._ledger = ledger
        self._tell = tell
        self._is_in_the_loop = switches.read(workspace.root).enabled
        self._stack = ExitStack()
        self._is_started = False
        self._heard = queue.SimpleQueue[Activity | str]()
        """What the process has told, and then its last words if it has ended."""
        self._crashes = 0
        self._phase = Phase.STOPPED
        self._phase_began = time.monotonic()
        self._failing_since = math.inf
        self._failure = Phase.FAILING
        self._trouble = ""
        self._key = ""
        self._is_wanted = wanted and workspace.config.loop.chat_agent is not None
        if self._is_wanted:
            self._take(self._first_activity())

    def inform(self, engine: Engine) -> None:
        """Let the engine know what it may expect of the agent."""
        if self._is_wanted:
            engine.built_in_agent = AgentOutlook(self._is_worth_waiting_for(), self._trouble)
            engine.agent_is_active = self._is_about_to_submit()

    def _is_about_to_submit(self) -> bool:
        """Whether trials are worth saving for it."""
        if self._phase is Phase.ASKING:
            return math.isinf(self._failing_since) and time.monotonic() - self._phase_began < REST_SECONDS
        return self._phase is Phase.WAITING

    def _is_worth_waiting_for(self) -> bool:
        """Whether a search with nothing else to run should go on. The loop waits out any outage, and a run not."""
        if self._phase is Phase.STOPPED:
            return False
        patience = UNREACHABLE_SECONDS if self._failure is Phase.UNREACHABLE else self._workspace.config.loop.deadline
        return self._is_in_the_loop or time.monotonic() - self._failing_since < patience

    def tend(self) -> None:
        """Pass on what the agent has told, and start it if it is not running. This never blocks."""
        while not self._heard.empty():
            heard = self._heard.get()
            if isinstance(heard, Activity):
                self._take(heard)
            else:
                self._note_the_end(last_words=heard)
        if self._phase is not Phase.STOPPED and not self._is_started:
            self._start()

    def close(self) -> None:
        """End the process. A request that is on its way stays on record."""
        self._stack.close()
        self._is_started = False

    def _first_activity(self) -> Activity:
        try:
            self._key = agent_key(self._workspace)
            obstacle = bar_to_a_round(self._workspace.config.loop, self._ledger.agent_usage())
        except InputError as error:  # after a reboot, the search goes on without the agent
            obstacle = str(error).removesuffix(".")
        if obstacle:
            return Activity(Phase.STOPPED, f"stopped: {obstacle}", is_news=True)
        return Activity(Phase.WAITING, "starting")

    def _start(self) -> None:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = self._stack.enter_context(keeping(_COMMAND, os.environ, **pipes))
        self._is_started = True
        threading.Thread(target=self._converse, args=[process.stdin, process.stdout], daemon=True).start()

    def _converse(self, requests: IO[bytes], reports: IO[bytes]) -> None:
        last_words = "it was killed"
        with suppress(OSError, ValueError):  # it has ended, or we have closed its pipes
            with requests:
                requests.write(pickle.dumps((self._workspace, self._key)))
            for line in reports:
                if line.startswith(b'{"phase"'):
                    phase, text, is_news = json.loads(line).values()
                    self._heard.put(Activity(Phase(phase), text, is_news))
                else:
                    last_words = line.decode(errors="replace").strip()
        self._heard.put(last_words)

    def _note_the_end(self, last_words: str) -> None:
        self.close()
        if self._phase is Phase.STOPPED:
            return
        self._crashes += 1
        if self._crashes < CRASHES_TO_STOP:
            self._take(Activity(Phase.WAITING, f"its process ended, and starts again: {last_words}", is_news=True))
        else:
            self._take(Activity(Phase.STOPPED, f"stopped: its process keeps ending: {last_words}", is_news=True))

    def _take(self, activity: Activity) -> None:
        self._phase = activity.phase
        self._phase_began = time.monotonic()
        text = "".join(filter(str.isprintable, " ".join(activity.text.split())))  # a model's words reach a terminal
        if activity.phase is Phase.STOPPED:
            self._trouble = text
        elif activity.phase in (Phase.FAILING, Phase.UNREACHABLE):
            self._trouble = "gets no answer from its endpoint"
            self._failure = activity.phase
            self._failing_since = min(self._failing_since, self._phase_began)
        elif activity.phase is Phase.WAITING:
            self._failing_since = math.inf
        if activity.is_news:
            self._tell(f"Agent: {text}")
        self._ledger.update_metadata(agent_activity={"phase": activity.phase, "text": text})
