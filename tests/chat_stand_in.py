"""A chat endpoint on loopback that gives planned replies, and keeps the requests."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USAGE = {"prompt_tokens": 1000, "completion_tokens": 100}


def completion(content, reason="stop", usage=USAGE):
    """A reply's status, headers and body."""
    return (
        200,
        {},
        json.dumps({"choices": [{"message": {"content": content}, "finish_reason": reason}], "usage": usage}),
    )


def idea(hypothesis="A guess.", **parts):
    return f"```json\n{json.dumps({'hypothesis': hypothesis, **parts})}\n```"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append(body | {"key": self.headers["Authorization"], "path": self.path})
        planned = self.server.plan.pop(0) if self.server.plan else self.server.otherwise
        if callable(planned):
            planned = planned(body)
        status, headers, text = completion(planned) if isinstance(planned, str) else planned
        with suppress(ConnectionError):  # the test may have killed its client
            self.send_response(status)
            for header in (headers | {"Content-Length": len(text.encode())}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


@contextmanager
def chat_stand_in():
    """Each entry of its `plan` is a text, a status with headers and a body, or a function that gives either."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.seen = []
        server.plan = []
        server.otherwise = "I have no idea."
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
