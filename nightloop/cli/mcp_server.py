"""The agent's tools, served over MCP. None of them raises a limit, starts an engine or shows the test split."""

import json
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import wraps
from pathlib import Path
from typing import Any

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp_types import ToolAnnotations

from nightloop.errors import InputError, NightloopError
from nightloop.models.describe import summary
from nightloop.models.files import read_document
from nightloop.models.parse import parse
from nightloop.orchestrator.commands import submit as submissions
from nightloop.orchestrator.commands.checkout import check_out
from nightloop.orchestrator.commands.show import look_up
from nightloop.orchestrator.engine.brief import brief_for_mcp
from nightloop.runs.views.leaderboard import leaderboard
from nightloop.runs.views.read import read_search
from nightloop.runs.workspace import Workspace, open_workspace
from nightloop.tasks.lm.designs import demands_of

LONGEST_WAIT = 50
"""In seconds. Clients give up on a call after about a minute."""
# Every answer goes into the agent's context, so each is kept short.
MOST_ROWS = 100
MOST_DIFF_LINES = 400
LATEST_TRIALS = 5


class Tools:
    """The tools for one workspace. A method's signature and docstring are what the agent is told about it."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def brief(self) -> object:
        """The goal, where the search stands, what has been tried, and how to submit."""
        return brief_for_mcp(self._workspace())

    def leaderboard(self, top: int = 10) -> object:
        """The champion, then the other candidates by their mean score."""
        top = max(1, min(top, MOST_ROWS))
        history = read_search(self._workspace(), top).history
        return [asdict(row) for row in leaderboard(history, top)]

    def show(self, candidate: str = "champion") -> object:
        """One candidate, by id or name: its setting, trials, verdicts, lineage, and diff from its parent."""
        workspace = self._workspace()
        view = look_up(workspace, read_search(workspace), candidate)
        return replace(view, diff=view.diff[:MOST_DIFF_LINES], trials=view.trials[-LATEST_TRIALS:]).as_json()

    def check(self, path: str = "", setting: dict[str, Any] | None = None) -> object:
        """Validate a setting, from a file or given here, and get its id and size. It costs no trial."""
        document: Any = setting
        if document is None:
            document = read_document(self._inside(path))
        return summary(document, parse(document, **demands_of(self._workspace())))

    def submit(self, path: str = "", note: str = "", params: dict[str, Any] | None = None) -> object:
        """Enter a setting (.json) or a model file (.py). In a search over a command, give no path: the working tree is
        entered. It gets the champion's parameters, except for `params`. To enter those alone, give the path `champion`.
        `note` says what you changed and why. This returns at once."""
        entry = path or None
        if path and path != submissions.CHAMPION:
            entry = str(self._inside(path))
        return submissions.submit(self._workspace(), entry, note, params).as_json()

    def wait(self, seconds: int = LONGEST_WAIT) -> object:
        """Wait for the verdict on the last submission. If it is still running after `seconds`, call this again."""
        workspace = self._workspace()
        if submissions.wait(workspace, max(0, min(seconds, LONGEST_WAIT))):
            return submissions.last_answer(workspace) or "Nothing has been submitted."
        if submissions.is_attended(workspace):
            return "It is still running."
        return "It is queued, but no engine is running."

    def checkout(self, candidate: str = "champion") -> object:
        """Bring a candidate's code or setting into the workspace. Unsaved work is moved to a folder, and kept."""
        return "\n".join(check_out(self._workspace(), candidate, abandon=True).changes) or "It is there already."

    def note(self, text: str) -> object:
        """Leave a note. The latest notes are in every brief, so a later conversation sees them."""
        submissions.leave_note(self._workspace(), text)
        return "Noted."

    def _workspace(self) -> Workspace:
        """Open the workspace afresh, since loop.yaml may be edited while the server runs."""
        return open_workspace(self._root)

    def _inside(self, path: str) -> Path:
        """Resolve a path of the agent's, which has to lie in the workspace."""
        resolved = (self._root / path).resolve()
        if not resolved.is_relative_to(self._root):
            raise InputError(f"{path} is outside the workspace, {self._root}.")
        return resolved


def server_for(root: Path) -> MCPServer:
    server: MCPServer = MCPServer("nightloop", instructions="Call `brief` first: it has the goal.", log_level="WARNING")
    tools = Tools(root)
    _add_tool(server, tools.brief, read_only=True)
    _add_tool(server, tools.leaderboard, read_only=True)
    _add_tool(server, tools.show, read_only=True)
    _add_tool(server, tools.check, read_only=True)
    _add_tool(server, tools.submit, read_only=False)
    _add_tool(server, tools.wait, read_only=True)
    _add_tool(server, tools.checkout, read_only=False)
    _add_tool(server, tools.note, read_only=False)
    return server


def _add_tool(server: MCPServer, tool: Callable[..., object], read_only: bool) -> None:
    """Register a tool so that its answer reaches the agent as text, and our errors as their message."""

    @wraps(tool)
    def call(**arguments: Any) -> str:
        try:
            answer = tool(**arguments)
        except (NightloopError, OSError) as error:
            raise ToolError(str(error)) from None
        if isinstance(answer, str):
            return answer
        return json.dumps(answer, ensure_ascii=False)

    hints = ToolAnnotations(read_only_hint=read_only, destructive_hint=False, open_world_hint=False)
    server.tool(annotations=hints, structured_output=False)(call)
