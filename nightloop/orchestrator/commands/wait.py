"""`nightloop wait` and `submit --wait`: get the submissions their verdicts, whether or not an engine is running."""

import logging
import math

from nightloop.errors import NightloopError
from nightloop.orchestrator.commands import submit as submissions
from nightloop.orchestrator.commands.guard import started_by_the_agent
from nightloop.orchestrator.commands.submit import Receipt
from nightloop.orchestrator.engine.plan import submissions_plan
from nightloop.orchestrator.engine.session import run_search
from nightloop.orchestrator.engine.status import Display
from nightloop.runs import switch as switches
from nightloop.runs.views.read import read_search
from nightloop.runs.workspace import Workspace
from nightloop.tasks.opening import settled

_log = logging.getLogger(__name__)


def await_verdict(workspace: Workspace, receipt: Receipt, display: Display) -> Receipt:
    """Wait until a submission has its verdict, and return its receipt with that in it."""
    await_verdicts(workspace, display)
    return receipt.updated(read_search(workspace).history)


def await_verdicts(workspace: Workspace, display: Display) -> None:
    """Wait until every submission has its verdict. If no engine is running, run the trials that they need here.

    A loop's search is never run here, because that would pass the loop's limits.
    """
    belongs_to_the_loop = switches.read(workspace.root).enabled or started_by_the_agent()
    why_stopped = None
    while not submissions.wait(workspace, math.inf):
        if belongs_to_the_loop:
            why_stopped = _why_the_loop_is_idle(workspace)
        if why_stopped:
            raise NightloopError(f"There is no verdict yet: {why_stopped}. The submission stays in the queue.")
        why_stopped = _run_here(workspace, display)


def _why_the_loop_is_idle(workspace: Workspace) -> str:
    switch = switches.read(workspace.root)
    if switch.enabled:
        return "the service is not running; try `nightloop resume`"
    return switch.why


def _run_here(workspace: Workspace, display: Display) -> str | None:
    """Run an engine for the submissions alone. Return why it stopped, or None if another engine got there first."""
    try:
        plan = submissions_plan(settled(workspace, display.phase))
        return run_search(plan, display, trials=None, more_seconds=None).reason
    except NightloopError as error:
        if not workspace.engine_running():
            raise
        _log.debug("Another engine has started, so we wait for that one: %s", error)
        return None
