"""MLflow's UI for one search: served on demand by this process, on loopback, to those who have its link."""

import html
import logging
import os
import secrets
import socket
import tempfile
import threading
import warnings
import webbrowser
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import uvicorn
from filelock import Timeout
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from nightloop.errors import InputError, NightloopError
from nightloop.runs.ledger.ledger import Ledger, open_ledger
from nightloop.runs.mirror.client import connect, describe_fault, load_mlflow, open_experiment, tracking_uri
from nightloop.runs.mirror.descendants import Descendants
from nightloop.runs.mirror.pages import CandidatesTable
from nightloop.runs.mirror.trials import Mirror, OnProgress, mirror_lock
from nightloop.runs.mirror.view import View, save_view, view_of
from nightloop.runs.workspace import Workspace

USUAL_PORT = 5000
ANY_FREE_PORT = 0
TOKEN_BYTES = 24
REFUSAL = "Open the whole link that `nightloop ui` printed. It is a new one at every start.\n"

_log = logging.getLogger(__name__)


def current_view(workspace: Workspace, on_progress: OnProgress, complain: Callable[[str], None]) -> View:
    """Bring MLflow up to date, and give the table of the search's candidates."""
    with open_ledger(workspace.ledger) as ledger:
        if not ledger.has_trials():
            raise InputError(f"The search {workspace.config.name} has no trials yet. Start it with `nightloop run`.")
        try:
            _catch_up(workspace, ledger, on_progress, complain)
            client = connect(workspace)
            view = view_of(open_experiment(client, workspace), ledger.metadata(), ledger.history())
            save_view(client, view)
        except Exception as error:
            raise NightloopError(f"MLflow cannot be used. {describe_fault(error)}") from None
    return view


def _catch_up(workspace: Workspace, ledger: Ledger, on_progress: OnProgress, complain: Callable[[str], None]) -> None:
    try:
        with mirror_lock(workspace).acquire(timeout=0):
            fault = Mirror(workspace, ledger).catch_up(on_progress=on_progress)
    except Timeout:  # a running engine keeps it up to date
        return
    if fault:
        complain(f"MLflow is behind ({fault}).")
    elif ledger.metadata().mlflow_warning:
        ledger.update_metadata(mlflow_warning=None)


class TokenGuard:
    """Serves an application under /TOKEN/, and refuses every other path.

    A cookie would not do: browsers send it to every port of the host, and so to other users' servers.
    MLflow's pages refer to everything by relative paths, so each of their requests carries the token.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._prefix = f"/{token}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        expected = f"{self._prefix}/".encode()
        if secrets.compare_digest(scope["raw_path"][: len(expected)], expected):
            await self._app({**scope, "root_path": self._prefix}, receive, send)
        else:
            await PlainTextResponse(REFUSAL, status_code=403)(scope, receive, send)


class UiServer:
    """The UI's server. It accepts connections from the start, and answers them once it is run."""

    def __init__(self, workspace: Workspace, view: View, listener: socket.socket) -> None:
        port = listener.getsockname()[1]
        token = secrets.token_hex(TOKEN_BYTES)
        self.address = f"http://127.0.0.1:{port}/{token}"
        self._listener = listener
        descendants = Descendants(tracking_uri(workspace), view.experiment)
        self._app = TokenGuard(CandidatesTable(_mlflow_app(workspace, port), view, descendants), token)

    def run(self) -> None:
        """Serve until a signal."""
        config = uvicorn.Config(
            self._app,
            log_level="error",  # the access log would show the token
            headers=[("Referrer-Policy", "no-referrer")],
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=1,
        )
        uvicorn.Server(config).run([self._listener])


def _mlflow_app(workspace: Workspace, port: int) -> ASGIApp:
    """MLflow's web application. `mlflow server` would put it on a port of its own, which nothing guards."""
    load_mlflow()
    os.environ.update(
        _MLFLOW_SERVER_FILE_STORE=tracking_uri(workspace),  # how `mlflow server` tells its workers
        _MLFLOW_SERVER_ARTIFACT_ROOT=str(workspace.search / "artifacts"),
        MLFLOW_SERVER_ALLOWED_HOSTS=f"127.0.0.1:{port},localhost:{port}",
        MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
    )
    with warnings.catch_warnings(action="ignore"):  # of what MLflow uses, which is nothing that the user can mend
        from mlflow.server.asgi import app

    return app


def listen(wanted_port: int | None) -> socket.socket:
    """A socket on loopback: at the wanted port, or without one at the usual port or any that is free."""
    ports = [wanted_port] if wanted_port else [USUAL_PORT, ANY_FREE_PORT]
    for port in ports:
        try:
            return socket.create_server(("127.0.0.1", port))
        except OSError as error:
            _log.debug("Port %d cannot be used: %s", port, error)
    raise InputError(f"Port {wanted_port} cannot be used. Choose another, or leave --port out.")


@contextmanager
def opened_in_browser(link: str, folder: Path) -> Iterator[None]:
    """Open a secret link through a private file that leads to it, since anyone can read a browser's arguments."""
    descriptor, name = tempfile.mkstemp(prefix="ui-", suffix=".html", dir=folder)
    page = Path(name)
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            file.write(f'<!doctype html><meta http-equiv="refresh" content="0; url={html.escape(link)}">\n')
        # Some browsers return only when they are closed.
        threading.Thread(target=webbrowser.open, args=[page.as_uri()], daemon=True).start()
        yield
    finally:
        page.unlink(missing_ok=True)
