"""The tests' own copies of Codex and Gemini CLI, against a stand-in model on loopback."""

import html
import json
import os
import queue
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from nightloop.runs import switch as switches
from tests.orchestrator.loop.project import GOAL, processes_of, project
from tests.support import NIGHTLOOP, history_of, program

pytestmark = pytest.mark.slow

PROGRAMS = Path(__file__).parents[1] / "clients/node_modules/.bin"


class Codex:
    name, arguments = "codex", ("--dangerously-bypass-hook-trust",)
    by_hand = ("exec", "--json", *arguments, "start")

    def configure(self, home, root, address):
        (home / ".codex").mkdir()
        provider = f'name = "standin", base_url = "{address}/v1", wire_api = "responses", env_key = "STANDIN_KEY"'
        lines = [
            'model = "stand-in"\nmodel_provider = "standin"\ncheck_for_update_on_startup = false',
            'cli_auth_credentials_store = "file"\nmcp_oauth_credentials_store = "file"\nweb_search = "disabled"',
            'analytics.enabled = false\nfeedback.enabled = false\notel.metrics_exporter = "none"',
            "features = { plugins = false, apps = false }",
            f'projects.{json.dumps(str(root), ensure_ascii=False)}.trust_level = "trusted"',
            f"model_providers.standin = {{ {provider}, request_max_retries = 0, stream_max_retries = 0 }}",
        ]
        (home / ".codex/config.toml").write_text("\n".join(lines), "utf-8")
        return {"CODEX_HOME": str(home / ".codex"), "STANDIN_KEY": "dummy"}

    def last_message(self, request):
        last = request["input"][-1]
        return html.unescape(last["content"][0]["text"]) if "content" in last else json.dumps(last)

    def events(self, number, tool):
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "I am done."}]}
        if tool:
            item = {"type": "function_call", "call_id": "c1", "namespace": "mcp__nightloop", "name": tool}
            item["arguments"] = '{"note": "a bonus"}'
        usage = {"input_tokens": 1, "output_tokens": 1, "total_tokens": 2}
        events = [
            {"type": "response.created", "response": {"id": f"r{number}"}},
            {"type": "response.output_item.done", "item": item | {"id": f"m{number}"}},
            {"type": "response.completed", "response": {"id": f"r{number}", "usage": usage}},
        ]
        return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)


class Gemini:
    name, arguments = "gemini", ("-m", "gemini-2.5-flash")
    by_hand = (*arguments, "-o", "json", "-p", "start")

    def configure(self, home, root, address):
        settings = {
            "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
            "privacy": {"usageStatisticsEnabled": False},
            "telemetry": {"enabled": False},
            "tools": {"useRipgrep": False},
            "model": {"disableLoopDetection": True},
            "security": {"auth": {"selectedType": "gemini-api-key"}},
        }
        (home / ".gemini").mkdir()
        (home / ".gemini/settings.json").write_text(json.dumps(settings))
        (root / ".env").touch()  # or it would read a parent's
        absent = {f"GEMINI_CLI_SYSTEM_{kind}_PATH": str(home / "absent.json") for kind in ("SETTINGS", "DEFAULTS")}
        flags = dict.fromkeys(["GEMINI_CLI_TRUST_WORKSPACE", "GEMINI_CLI_NO_RELAUNCH"], "true")
        return (
            {"GEMINI_API_KEY": "dummy", "GOOGLE_GEMINI_BASE_URL": address, "GEMINI_CLI_HOME": str(home)}
            | absent
            | flags
        )

    def last_message(self, request):
        return "".join(part.get("text") or json.dumps(part) for part in request["contents"][-1]["parts"])

    def events(self, number, tool):
        call = {"functionCall": {"name": f"mcp_nightloop_{tool}", "args": {"note": "a bonus"}}}
        content = {"role": "model", "parts": [call if tool else {"text": "I am done."}]}
        usage = {"promptTokenCount": 1, "candidatesTokenCount": 1, "totalTokenCount": 2}
        event = {"candidates": [{"content": content, "finishReason": "STOP"}], "usageMetadata": usage}
        return f"data: {json.dumps(event)}\n\n"


@contextmanager
def stand_in_model(client):
    """Yields its address, and a queue of each request with the queue on which the test gives the tool to call."""
    requests, numbers = queue.Queue(), iter(range(10**6))

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.put((json.loads(self.rfile.read(int(self.headers["Content-Length"]))), reply := queue.Queue()))
            with suppress(OSError, queue.Empty):
                body = client.events(next(numbers), reply.get(timeout=120)).encode()
                self.send_response(200)
                self.send_header("Content-Type", "text/event-stream")
                self.end_headers()
                self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


@pytest.mark.parametrize("client", [Codex(), Gemini()], ids=["codex", "gemini"])
def test_it_is_kept_going_submits_gets_its_verdict_and_stops_when_disabled(root, home, tmp_path, client):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("a client is only run where there is no network but loopback, as .ci/run arranges")
    program(str(PROGRAMS / client.name))
    (tmp_path / "tmp").mkdir()
    folders = [home / "bin", PROGRAMS, Path(sys.executable).parent, Path(program("node")).parent, "/usr/bin", "/bin"]

    with stand_in_model(client) as (address, requests):
        project(root, task={"env": {"PACE": 0.3}}, loop={"agent": client.name, "args": list(client.arguments)})
        env = {"PATH": os.pathsep.join(map(str, folders)), "HOME": str(home), "TMPDIR": str(tmp_path / "tmp")}
        env |= client.configure(home, root, address)

        def command(*arguments):
            subprocess.run([*NIGHTLOOP, "-C", root, *arguments], env=env, check=True, timeout=120)

        def heard():
            request, reply = requests.get(timeout=120)
            return client.last_message(request), reply.put, json.dumps(request)

        command("enable", "--no-boot")
        message, answer, _ = heard()
        assert ("Round 1 of" in message, GOAL in message) == (True, True)
        answer(None)
        message, answer, _ = heard()
        assert ("Round 2 of" in message, GOAL in message, "goes on" in (root / ".nightloop/loop.log").read_text()) == (
            True,
        ) * 3
        (root / "lib.py").write_text("BONUS = 1\n")
        answer("submit")
        message, answer, _ = heard()
        assert history_of(root).submissions[0].candidate.id in message
        answer(None)
        message, _, whole = heard()
        assert ("Round 3 of" in message, "in the champion" in message, "Round 1 of" in whole) == (True, True, True)
        assert "the service will resume it" in switches.read(root).release_reason
        command("disable")
        assert (processes_of(home), requests.empty()) == ([], True)

        # The same client, started by the user and attached.
        project(root, task={"env": {"PACE": 0.3}})
        command("enable", "--no-boot", "--attach", client.name)
        own = [PROGRAMS / client.name, *client.by_hand]
        with subprocess.Popen(own, env=env, cwd=root, stdin=subprocess.DEVNULL, start_new_session=True) as chat:
            try:
                heard()[1](None)
                message, answer, _ = heard()
                assert GOAL in message
                command("disable")
                answer(None)
                assert (chat.wait(60), requests.empty()) == (0, True)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(chat.pid, 9)
