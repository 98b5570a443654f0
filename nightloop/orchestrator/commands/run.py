"""`nightloop run`: search in the foreground until a limit, or until Ctrl-C."""

from dataclasses import dataclass

from nightloop.errors import InputError, NightloopError
from nightloop.orchestrator.commands.agent import check_chat_agent
from nightloop.orchestrator.commands.guard import refuse_an_agent
from nightloop.orchestrator.engine.notify import Event, notify
from nightloop.orchestrator.engine.plan import search_plan
from nightloop.orchestrator.engine.session import INTERRUPTED, Ending, run_search
from nightloop.orchestrator.engine.status import Display
from nightloop.runs import switch as switches
from nightloop.runs.ledger.records import State
from nightloop.runs.views.format import headline, short_id
from nightloop.runs.views.read import SearchState, read_search
from nightloop.runs.workspace import Workspace
from nightloop.tasks.opening import settled
from nightloop.tasks.registry import task_of


@dataclass(frozen=True, kw_only=True)
class RunResult:
    """How a run ended, and the search as it left it."""

    ending: Ending
    search: SearchState

    def raise_if_failed(self) -> None:
        if not self.ending.failed:
            return
        history = self.search.history
        last = [trial for trial in history.trials.values() if trial.state.finished][-1]
        cause = "No trial got a score"
        if history.counts[State.DONE]:
            cause = "The machine keeps spoiling trials"
        raise NightloopError(
            f"{cause}. The last one: {headline(last.reason)}. See `nightloop show {short_id(last.candidate)}`."
        )


def run_in_foreground(workspace: Workspace, display: Display, trials: int | None, seconds: float | None) -> RunResult:
    """Carry the search on. `trials` replaces budget.trials, and `seconds` what is left of budget.total."""
    refuse_an_agent("`run`")
    if switches.read(workspace.root).enabled:
        raise InputError("The loop is on, and runs this search. See `nightloop status`, or `nightloop disable` first.")
    check_chat_agent(workspace)
    workspace = settled(workspace, display.phase)
    remark = task_of(workspace).remark_before_run()
    if remark:
        display.tell(remark)
    ending = run_search(search_plan(workspace), display, trials, seconds)
    if ending.reason != INTERRUPTED:
        notify(workspace, Event.END, f"Stopped: {ending.reason}.")
    if ending.doubt and ending.reason == ending.doubt.text:  # a ranking would show only noise
        raise NightloopError(f"Stopped: {ending.reason}.")
    return RunResult(ending=ending, search=read_search(workspace))
