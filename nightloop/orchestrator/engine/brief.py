"""Writes the agent's brief, and hands it to the stop hook."""

from nightloop.hooks.brief.advice import Tools
from nightloop.hooks.brief.text import Sources, brief
from nightloop.runs import switch as switches
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.ledger import open_ledger
from nightloop.runs.views.read import read_search
from nightloop.runs.workspace import Workspace
from nightloop.tasks.registry import read_moves


def write_brief(workspace: Workspace, history: History | None = None) -> str:
    """Return the brief for the loop's agent. If the loop is on, the hook gets it too, with loop.yaml's limits."""
    text = brief(_sources(workspace, history), Tools.of(workspace.config.loop))
    if switches.read(workspace.root).enabled:
        with switches.editing(workspace.root) as switch:
            switch.brief = text
            switch.brief_stamp = workspace.stamp
            switch.max_rounds = workspace.config.loop.max_rounds
            switch.max_spend = workspace.config.loop.max_spend
    return text


def brief_for_mcp(workspace: Workspace) -> str:
    """Return the brief for an agent that has asked for it through MCP."""
    return brief(_sources(workspace, history=None), Tools.MCP)


def brief_for_chat(workspace: Workspace, history: History, most_bytes: int) -> str:
    """Return the brief for the built-in agent. It names no tool, and leaves out the champion's design."""
    return brief(_sources(workspace, history), Tools.NONE, most_bytes)


def _sources(workspace: Workspace, history: History | None) -> Sources:
    history = history or read_search(workspace).history
    groups = read_moves(workspace, []).groups
    with open_ledger(workspace.ledger) as ledger:
        metadata = ledger.metadata()
        notes = ledger.notes()
    return Sources(workspace=workspace, history=history, metadata=metadata, groups=groups, notes=notes)
