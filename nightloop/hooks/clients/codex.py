from nightloop.hooks.clients.base import Client, Payload
from nightloop.runs.switch import AGENT_MARK


class Codex(Client):
    name = program = "codex"
    hook_file, mcp_file = ".codex/hooks.json", ".codex/config.toml"
    approval = "trust this project, then approve the hook in /hooks; until then Codex skips both without a word"

    def sent(self, payload: Payload) -> bool:
        return "turn_id" in payload

    def headless(self, prompt: str, session: str, dollars: float, extra: list[str]) -> list[str]:
        options = ["--json", "--sandbox", "workspace-write", "--skip-git-repo-check", *extra]
        return ["exec", *options, *["resume", session] * bool(session), prompt]

    def mcp_options(self) -> dict[str, object]:
        """Headless, it cancels a call that would need approval. It hands a server only the variables named."""
        return {"default_tools_approval_mode": "approve", "env_vars": [AGENT_MARK]}
