import json
import sys

from nightloop.hooks.clients.base import Client, Payload
from nightloop.runs.switch import AGENT_MARK, PROGRAM


class Codex(Client):
    name = program = "codex"
    hook_file, mcp_file = ".codex/hooks.json", ".codex/config.toml"
    approval = "trust this project, then approve the hook in /hooks; until then Codex skips both without a word"

    def sent(self, payload: Payload) -> bool:
        return "turn_id" in payload

    def headless(self, prompt: str, session: str, dollars: float, extra: list[str]) -> list[str]:
        # Unless a server is required, a turn begins without its tools. In the project's file that could break Codex.
        server = {"command": sys.executable, "args": [*PROGRAM, "mcp"], "required": True} | self.mcp_options()
        options = ["--json", "--sandbox", "workspace-write", "--skip-git-repo-check"]
        for key, value in server.items():
            options += ["-c", f"mcp_servers.nightloop.{key}={json.dumps(value, ensure_ascii=False)}"]
        return ["exec", *options, *extra, *["resume", session] * bool(session), prompt]

    def mcp_options(self) -> dict[str, object]:
        """Headless, it cancels a call that would need approval. It hands a server only the variables named."""
        return {"default_tools_approval_mode": "approve", "env_vars": [AGENT_MARK]}
