"""The changes to MLflow's pages as `ui` serves them, which make its table one of candidates over their trials.

They rely on how those pages are written. MLflow's minor version is pinned, and a test in a browser guards each.
"""

import json
import re
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from nightloop.runs.mirror.descendants import Descendants
from nightloop.runs.mirror.view import ONLY_CANDIDATES, View

_WHEN_TO_NEST = re.compile(rb"!(?P<order>[\w$]+)&&!(?P<filter>[\w$]+)\|\|(?P=order)===[\w$.]+\.DATE,\[")
"""MLflow nests runs only if they are sorted by date."""
_ROOM_ON_A_PHONE = b"""<style>
@media (max-width: 700px) {
  aside:has(+ main) { display: none !important; }
  aside + main { margin: 0 !important; }
}
</style>"""
"""MLflow's sidebar would take half of the screen."""
_FIRST_VISIT = """<script>
(() => {
  const [key, start, table] = %s;
  if (localStorage.getItem("nightloop-start") === start) return;
  if (innerWidth <= 700) table.columnOrder.push(...table.columnOrder.splice(1, 1));  // the mean before the date
  const stored = JSON.parse(localStorage.getItem(key) || "{}");
  localStorage.setItem(key, JSON.stringify({...stored, ...table}));
  localStorage.setItem("mlflow.assistant.fab.autoOpenedOnFirstLoad_v1", "true");  // or it opens over the table
  localStorage.setItem("nightloop-start", start);
})();
</script>"""
"""A shared view is forgotten at a reload, and the browser's own is not. Once stored, it is the user's to change."""


class CandidatesTable(BaseHTTPMiddleware):
    """Serves MLflow's application, with those changes."""

    def __init__(self, app: ASGIApp, view: View, descendants: Descendants) -> None:
        super().__init__(app)
        self._descendants = descendants
        key = f'MLflowLocalStorage-1.1-ExperimentPage-["{view.experiment}"]-ReactComponentState'
        arguments = json.dumps([key, secrets.token_hex(8), view.state]).replace("<", r"\u003c")
        self._script = (_FIRST_VISIT % arguments).encode()

    async def dispatch(self, request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
        path = request.scope["path"].removeprefix(request.scope["root_path"])
        if path == "/":
            return await _changed(await call_next(request), self._with_our_table)
        if path.endswith(".chunk.js"):
            return await _changed(await call_next(request), _nesting_candidates)
        if path == "/ajax-api/2.0/mlflow/runs/search" and ONLY_CANDIDATES.encode() in await request.body():
            return await _changed(await call_next(request), self._with_their_trials)
        return await call_next(request)

    def _with_our_table(self, page: bytes) -> bytes:
        return page.replace(b"</head>", _ROOM_ON_A_PHONE + self._script + b"</head>")

    def _with_their_trials(self, answer: bytes) -> bytes:
        """A page of runs then has a hundred candidates, however many trials the first of them has."""
        found = json.loads(answer)
        runs = found.setdefault("runs", [])
        runs += self._descendants.of([run["info"]["run_id"] for run in runs])
        return json.dumps(found).encode()


def _nesting_candidates(script: bytes) -> bytes:
    marker = json.dumps(ONLY_CANDIDATES).encode()
    if b".DATE,[" not in script:
        return script
    return _WHEN_TO_NEST.sub(lambda rule: b"%s?.includes(%s)||%s" % (rule["filter"], marker, rule[0]), script)


async def _changed(response: Any, change: Callable[[bytes], bytes]) -> Response:
    if response.status_code != 200:
        return response
    body = b"".join([piece async for piece in response.body_iterator])
    headers = {name: value for name, value in response.headers.items() if name != "content-length"}
    return Response(await run_in_threadpool(change, body), headers=headers)
