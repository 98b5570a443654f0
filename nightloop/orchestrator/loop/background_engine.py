"""The engine as the loop runs it: it keeps the brief current, obeys the switch, and turns it off when it is done."""

import math
import os
import time
from pathlib import Path
from typing import NamedTuple

from nightloop.errors import InputError, NightloopError
from nightloop.hooks.rounds import BARREN_ROUNDS
from nightloop.orchestrator.engine.brief import write_brief
from nightloop.orchestrator.engine.engine import Engine
from nightloop.orchestrator.engine.pacing import Limits
from nightloop.orchestrator.engine.plan import Plan, search_plan
from nightloop.orchestrator.engine.session import run_search
from nightloop.orchestrator.engine.status import Display
from nightloop.runs import switch as switches
from nightloop.runs.ledger.history import History
from nightloop.runs.workspace import open_workspace
from nightloop.tasks.opening import settled

SWITCH_SECONDS = 0.5
"""How often the switch is read."""
BRIEF_SECONDS = 5
"""For finished trials alone, the brief is rewritten no more often than this."""
SILENT_SECONDS = 1800
"""After so long without a sign of life from an attached conversation, the tuner waits for it no more."""


def run_engine(root: Path, display: Display) -> None:
    """Runs the workspace's search for as long as the loop is on."""
    if not switches.read(root).enabled:
        return
    with switches.editing(root) as switch:
        switch.engine_pid = os.getpid()  # on a full disk the service may have started us, and failed to note it
    try:
        plan = search_plan(settled(open_workspace(root), display.phase))
        ending = run_search(plan, display, trials=None, more_seconds=None, stop_reason=_Supervisor(plan).stop_reason)
    except InputError as error:  # another try would end the same way
        switches.switch_off(root, str(error).removesuffix("."))
        raise
    if ending.mlflow_fault:
        switches.log(root, f"engine: MLflow is behind ({ending.mlflow_fault}). The next `ui` or search catches it up.")
    if ending.failed:
        raise NightloopError(f"The engine stopped: {ending.reason}.")


class _Counts(NamedTuple):
    """How much of the history there is for a brief to tell of."""

    rulings: int
    submissions: int
    trials: int

    @classmethod
    def of(cls, history: History) -> "_Counts":
        return cls(rulings=history.rulings, submissions=len(history.submissions), trials=history.finished)


class _Supervisor:
    """Stands between the engine and the loop's switch, and is consulted before every turn."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._workspace = plan.workspace
        self._root = plan.workspace.root
        self._switch = switches.Switch()
        self._switch_read_at = -math.inf
        self._briefed: _Counts | None = None
        self._briefed_at = -math.inf

    def stop_reason(self, engine: Engine) -> str | None:
        if time.monotonic() - self._switch_read_at > SWITCH_SECONDS:
            self._switch = switches.read(self._root)
            self._switch_read_at = time.monotonic()
        if not self._switch.enabled:
            return f"the loop is off: {self._switch.why}"

        is_edited = self._workspace.stamp != switches.stamp_of_config(self._root)
        if is_edited:
            self._workspace = open_workspace(self._root)
            engine.limits = Limits.of(self._workspace.config.budget)
        counts = _Counts.of(engine.history)
        if is_edited or self._is_brief_stale(counts):
            write_brief(self._workspace, engine.history)
            self._briefed = counts
            self._briefed_at = time.monotonic()

        if self._has_an_agent() and engine.built_in_agent is None:  # that one speaks for itself
            engine.agent_is_active = self._is_agent_at_work()
        reason = engine.stop_reason()
        agent_can_go_on = self._has_an_agent() and engine.history.champion_verdict is not None
        if reason and reason.startswith(self._plan.exhausted_reason) and agent_can_go_on:
            reason = self._switch.retired or None  # the workers stay warm for the agent
        if reason and not engine.broken:
            switches.switch_off(self._root, reason)
        return reason

    def _is_brief_stale(self, now: _Counts) -> bool:
        before = self._briefed
        if before is None or now.rulings != before.rulings or now.submissions != before.submissions:
            return True
        return now.trials != before.trials and time.monotonic() - self._briefed_at > BRIEF_SECONDS

    def _is_agent_at_work(self) -> bool:
        """Whether a submission may come soon: the agent is not retired, failing, barren or silent."""
        switch = self._switch
        if switch.retired or switch.barren >= BARREN_ROUNDS:
            return False
        if switch.headless:
            return switch.failures == 0
        return time.time() - max(switch.owner_seen, switch.round_began) < SILENT_SECONDS

    def _has_an_agent(self) -> bool:
        return bool(self._switch.headless or self._switch.owner or self._switch.attach)
