from nightloop.hooks.clients.base import HOOK_SECONDS, Client, Payload, resuming, text_at


class Cursor(Client):
    """Cursor's agent. Its hook is said not to fire in a headless run. The service then begins every round."""

    name = "cursor"
    program = "cursor-agent"
    hook_file = ".cursor/hooks.json"
    mcp_file = ".cursor/mcp.json"
    rules_file = ".cursor/cli.json"
    tool_rule = "Mcp(nightloop:*)"
    edit_rule = "Write(**/*)"
    event = "stop"
    approval = "trust this workspace, approve the nightloop MCP server, and restart Cursor if the hook does not load"

    def sent(self, payload: Payload) -> bool:
        return "conversation_id" in payload

    def headless(self, prompt_file: str, session: str, dollars: float, extra: list[str]) -> list[str]:
        return ["-p", "--output-format", "json", "--trust", "--approve-mcps", *resuming(session), *extra]

    def session(self, payload: Payload) -> str:
        return text_at(payload, "conversation_id")

    def finished_its_turn(self, payload: Payload) -> bool:
        return super().finished_its_turn(payload) and payload.get("status") == "completed"  # it also fires on an abort

    def block(self, text: str) -> dict[str, str]:
        return {"followup_message": text}

    def hook_entry(self, command: str) -> dict[str, object]:
        return {"command": command, "timeout": HOOK_SECONDS, "loop_limit": None}  # its own limit is 5

    def hook_preamble(self) -> dict[str, object]:
        return {"version": 1}
