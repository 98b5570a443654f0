"""The built-in agent at a glance: what it is doing, and what it has used."""

from dataclasses import asdict, dataclass

from nightloop.runs.ledger.ledger import open_ledger
from nightloop.runs.workspace import Workspace


@dataclass(frozen=True, kw_only=True)
class AgentStatus:
    """Its fields are the keys of `agent` in `status --json`."""

    model: str
    phase: str
    """`idle` while no engine runs, or else one of those in agent/activity.py."""
    activity: str
    rounds: int
    replies: int
    submitted: int
    tokens: int
    dollars: float | None
    """None while nothing has had a price."""


def agent_status(workspace: Workspace) -> AgentStatus | None:
    """Return None unless `loop.agent` names an endpoint."""
    agent = workspace.config.loop.chat_agent
    if agent is None:
        return None
    with open_ledger(workspace.ledger) as ledger:
        last = ledger.metadata().agent_activity
        usage = ledger.agent_usage()
    if last is None or not (last["phase"] in ("stopped", "finished") or workspace.engine_running()):
        last = {"phase": "idle", "text": "idle, as the search is not running"}
    return AgentStatus(model=agent.model, phase=last["phase"], activity=last["text"], **asdict(usage))
