"""MLflow's UI for one search: started on demand, on loopback, and stopped with us."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx
from filelock import Timeout

from nightloop.errors import InputError, NightloopError
from nightloop.reaper import reaping
from nightloop.runs.ledger import open_ledger
from nightloop.runs.mirror import Mirror, describe_fault, mirror_lock
from nightloop.runs.tracking import NO_OUTSIDE_CONTACT, tracking_uri
from nightloop.runs.workspace import Workspace

START_SECONDS = 120


def ranked_page(workspace: Workspace) -> str:
    """Bring MLflow up to date, and give the path of the search's runs, best first."""
    with open_ledger(workspace.ledger) as ledger:
        if not ledger.has_trials():
            raise InputError(f"The search {workspace.config.name} has no trials yet. Start it with `nightloop run`.")
        try:
            try:
                with mirror_lock(workspace).acquire(timeout=0):
                    mirror = Mirror(workspace, ledger)
                    mirror.catch_up()
            except Timeout:  # a running engine keeps it up to date
                mirror = Mirror(workspace, ledger)
        except Exception as error:
            raise NightloopError(f"MLflow cannot be used. {describe_fault(error)}") from None
    return mirror.ranked_page


@contextmanager
def serve(workspace: Workspace, port: int | None) -> Iterator[tuple[str, "subprocess.Popen[bytes]"]]:
    """The server's address and process, once it answers."""
    port = _free_port(port)
    address, log_path = f"http://127.0.0.1:{port}", workspace.search / "ui.log"
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--workers", "1", "--allowed-hosts", f"127.0.0.1:{port},localhost:{port}", "--no-serve-artifacts"]
    settings = NO_OUTSIDE_CONTACT | {
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_BACKEND_STORE_URI": tracking_uri(workspace),  # not an argument: it may hold a password
    }
    with reaping(), log_path.open("wb") as log:
        server = subprocess.Popen(command, cwd=workspace.search, env=os.environ | settings, stdout=log, stderr=log)
        deadline = time.monotonic() + START_SECONDS
        while not answers(address):
            if server.poll() is not None or time.monotonic() > deadline:
                raise NightloopError(f"MLflow's UI did not start. Its log is {log_path}.")
            time.sleep(0.2)
        yield address, server


def _free_port(wanted: int | None) -> int:
    for port in [wanted] if wanted else [5000, 0]:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)) as probe:
            return probe.getsockname()[1]
    raise InputError(f"Port {wanted} cannot be used. Choose another, or leave --port out.")


def answers(address: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{address}/health", timeout=5, trust_env=False).is_success
    return False
