from nightloop.hooks.clients.base import Client, Payload, resuming, text_at


class Grok(Client):
    """xAI's Grok CLI. It allows 8 continuations in a turn. The service then begins another."""

    name = "grok"
    program = "grok"
    hook_file = ".grok/hooks/nightloop.json"
    mcp_file = ".grok/config.toml"
    approval = "run /hooks-trust in this folder; until then Grok skips the hook and the tools without a word"

    def sent(self, payload: Payload) -> bool:
        return "hookEventName" in payload

    def headless(self, prompt_file: str, session: str, dollars: float, extra: list[str]) -> list[str]:
        options = ["--output-format", "json", "--no-auto-update", "--permission-mode", "dontAsk"]
        options += ["--disallowed-tools", "run_terminal_cmd"]  # a command that is not allowed would cancel the turn
        for rule in ("Edit(./**)", "Write(./**)", "MCPTool(nightloop__*)"):
            options += ["--allow", rule]
        return ["--prompt-file", prompt_file, *options, *resuming(session), *extra]

    def session(self, payload: Payload) -> str:
        return text_at(payload, "sessionId")

    def finished_its_turn(self, payload: Payload) -> bool:
        return payload.get("hookEventName") == "stop" and payload.get("reason") == "end_turn"  # not the session's end
