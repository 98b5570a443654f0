"""What the brief tells an agent to do, in terms of the tools that this agent has."""

import os
import shlex
import shutil
import sys
from enum import Enum, auto

from nightloop.config.loop_yaml import Config, Loop
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.metadata import Metadata
from nightloop.runs.secrets import mask_for

LONGEST_QUOTE = 300
GUIDANCE = (
    "How to work: state a hypothesis, and test one idea at a time. Prefer the simple change: at an equal score, less "
    "code wins. Bundle gains that are too small to prove alone into one submission. Do not repeat an idea in the table."
)


class Tools(Enum):
    """How an agent acts on the search."""

    MCP = auto()
    COMMANDS = auto()
    NONE = auto()
    """The built-in agent only replies."""

    @classmethod
    def of(cls, loop: Loop) -> "Tools":
        """A headless client may use our MCP tools, but no shell. Any other reader has a shell."""
        return cls.MCP if isinstance(loop.coding_agent, str) else cls.COMMANDS


def instructions(config: Config, tools: Tools) -> str:
    if tools is Tools.NONE:
        return GUIDANCE
    mask = mask_for(config.task.variables, os.environ, [])
    what = config.task.submit_help(quote=lambda text: mask(text)[:LONGEST_QUOTE])
    how = _mcp_tools(config) if tools is Tools.MCP else _commands(config)
    return (
        f"{GUIDANCE} Do not train anything yourself: that would slow the timed trials. "
        "Only a measured result ends the search, so saying that you are done does not.\n\n"
        f"How to submit: {what} {how} {_way_back(tools)}"
    )


def last_rejection(metadata: Metadata, history: History, tools: Tools) -> list[str]:
    """Why the last submission was turned away, and how to undo it. There is nothing once another is in the queue."""
    rejection = metadata.last_rejection
    if rejection is None or rejection.submissions != len(history.submissions):
        return []
    idea = f" The idea was: {rejection.note}" if rejection.note else ""
    return [f"{rejection.reason.removesuffix('.')}.{idea}", f"Mend it, or undo it. {_way_back(tools)}"]


def _way_back(tools: Tools) -> str:
    if tools is Tools.MCP:
        return "The tool `checkout` brings the champion back, and keeps what you abandon."
    return f"`{_program()} checkout champion --abandon` brings the champion back, and keeps what you abandon."


def _mcp_tools(config: Config) -> str:
    submit = "`submit` (with a `note`, and `params` if you wish)" if config.space else "`submit` (with a `note`)"
    names = [submit, "`wait`", "`show`", "`leaderboard`", "`note`"]
    if config.task.traits.edits_settings:
        names.append("`check`")
    return f"Use the nightloop MCP tools: {', '.join(names)}."


def _commands(config: Config) -> str:
    submit = "submit"
    if not config.task.traits.snapshots_project:
        submit += " PATH"
    submit += ' --note "the idea"'
    if config.space:
        submit += " [--set NAME=VALUE]"
    commands = [f"`{_program()} {words}`" for words in (submit, "wait", "show ID", 'note "what to remember"')]
    return f"Use the commands {', '.join(commands)}."


def _program() -> str:
    """What starts us in the agent's shell. A virtual environment need not be on the PATH."""
    if shutil.which("nightloop"):
        return "nightloop"
    return f"{shlex.quote(sys.executable)} -m nightloop"
