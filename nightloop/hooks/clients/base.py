"""What nightloop must know of an agent client. The defaults are Claude Code's, which most others follow."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

Payload = Mapping[str, object]
"""The JSON object that a client sends to its stop hook."""
HOOK_SECONDS = 30
LONGEST_FIELD = 500


class Client(ABC):
    """One coding client: where its settings are, how it calls a stop hook, and how it is run headless."""

    name: str
    program: str
    hook_file: str
    event = "Stop"
    mcp_file: str
    rules_file = ""
    """The file that lists what it may do without asking, if no option of `headless` can say that."""
    tool_rule = ""
    """The entry there that allows our tools."""
    edit_rule = ""
    """The entry that allows it to edit the workspace."""
    approval: str
    """What the user must allow before the client runs our hook and tools."""

    @abstractmethod
    def sent(self, payload: Payload) -> bool:
        """Whether the payload has a field that only this client sends."""

    @abstractmethod
    def headless(self, prompt_file: str, session: str, dollars: float, extra: list[str]) -> list[str]:
        """The arguments of one run, resuming `session` if there is one. It may edit the workspace and use our tools.

        The file that holds the prompt is also the run's standard input.
        """

    def session(self, payload: Payload) -> str:
        """The id of the conversation that has stopped."""
        return text_at(payload, "session_id")

    def finished_its_turn(self, payload: Payload) -> bool:
        """Whether the agent stopped by itself, and was not interrupted or closed."""
        return payload.get("hook_event_name", self.event) == self.event

    def block(self, text: str) -> dict[str, str]:
        """The reply that makes the agent go on, with `text` as its next prompt."""
        return {"decision": "block", "reason": text}

    def hook_entry(self, command: str) -> dict[str, object]:
        """What goes into its hook file to have `command` run at every stop."""
        return {"hooks": [{"type": "command", "command": command, "timeout": HOOK_SECONDS}]}

    def hook_preamble(self) -> dict[str, object]:
        """Keys that its hook file must have."""
        return {}

    def mcp_options(self) -> dict[str, object]:
        """Keys that our MCP server's entry must have, beside its command."""
        return {}


def text_at(payload: Payload, key: str) -> str:
    """A short text in the payload, or nothing if the field is missing or anything else."""
    value = payload.get(key)
    if isinstance(value, str) and len(value) < LONGEST_FIELD:
        return value
    return ""


def resuming(session: str, word: str = "--resume") -> list[str]:
    """The arguments that resume a conversation, if there is one."""
    return [word, session] if session else []
