"""A private Ray on this machine: on loopback only, in contact with nobody, and gone when we are."""

import logging
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import psutil

from nightloop.errors import NightloopError
from nightloop.orchestrator.workers.rocm import rocm_devices_accepted
from nightloop.system.processes import NEW_GROUP, reaping
from nightloop.system.signals import signals_deferred

WORKER_SETTINGS = {
    "RAY_worker_niceness": "0",  # at Ray's own 15, any other busy process would starve a wall-clock trial
    "RAY_kill_child_processes_on_worker_exit": "false",  # a keeper has to outlive its worker, to end a trial's daemons
}
"""What Ray reads from the environment of each worker's process, here or on a cluster."""
START_TRIES = 3
_PREFIX = "nightloop-"
_LONGEST_FOLDER = 39  # Ray appends 64 bytes to make socket paths, which macOS caps at 103
_OBJECT_STORE_BYTES = 80 * 2**20
_LOG_BYTES = 16 * 2**20
_LONGEST_CAUSE = 400
_TOKEN = secrets.token_hex(32)
"""One for the whole process, since Ray keeps the first that it reads, and `compare --tune` starts Ray twice."""

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Services:
    """Ray's own processes, such as its raylet."""

    processes: list[psutil.Process]

    def require_alive(self) -> None:
        """Raise if one has died. Ray then reports nothing, and every trial would seem to hang by its own fault."""
        for service in self.processes:
            if not service.is_running() or service.status() == psutil.STATUS_ZOMBIE:
                raise NightloopError("One of Ray's own processes has died. No result is lost. Run again to carry on.")


@contextmanager
def local_ray(cpus: int, worker_environment: Mapping[str, str]) -> Iterator[Services]:
    """Run a private Ray.

    Enter this before anything imports Ray, and on the main thread: its processes die with the thread that started them.
    """
    os.environ.update(worker_environment)
    with ExitStack() as stack:
        with rocm_devices_accepted():
            load_ray()
            services = _start(cpus, stack)
        try:
            yield services
        except Exception:
            services.require_alive()  # once one has died, any call into Ray may raise anything
            raise


def load_ray() -> None:
    """Import Ray, set up to keep to this machine."""
    os.environ.update(
        WORKER_SETTINGS,
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # despite its name, this is what keeps Linux on loopback too
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
        RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO="0",  # GPUs are leased by us, so Ray must leave them visible
        RAY_AUTH_MODE="token",  # other users of the machine can reach loopback
        RAY_AUTH_TOKEN=_TOKEN,
        RAY_ROTATION_MAX_BYTES=str(_LOG_BYTES),
        RAY_ROTATION_BACKUP_COUNT="1",
    )
    for name in ("RAY_ADDRESS", "RAY_REDIS_ADDRESS"):
        os.environ.pop(name, None)
    import ray._private.node

    # That process asks cloud metadata addresses who it is, whatever the settings say. Actors do not need it.
    ray._private.node.Node.start_api_server = lambda self, **options: None  # type: ignore[method-assign]
    # On macOS this would take us out of the process group of `make` or a script, which is where Ctrl-C goes.
    # Our own reaper does its job.
    ray._private.node.Node.start_reaper_process = lambda self: None  # type: ignore[method-assign]
    if sys.platform == "win32":
        # Ray's own class shares our console, and stops a process by Ctrl-Break. With no console, that is an error.
        ray._private.services.ConsolePopen = _start_in_a_hidden_console  # type: ignore[assignment, misc]


def _start_in_a_hidden_console(command: list[str], creationflags: int, **options: Any) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(command, creationflags=creationflags | NEW_GROUP["creationflags"], **options)


def init_ray(**options: Any) -> None:
    """Call `ray.init`, and keep signals in our own hands. A Ray that is interrupted halfway may hang or crash."""
    import ray

    # Left alone, Ray would give SIGTERM a handler in Python and another in C++, which exit from wherever they strike.
    ray._private.utils.set_sigterm_handler = lambda sigterm_handler: None
    ray._private.ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER = True
    with signals_deferred():
        ray.init(**options)


def describe_start_error(error: Exception) -> str:
    """What `ray.init` raised, as one line without a full stop."""
    return " ".join(str(error).split())[:_LONGEST_CAUSE].removesuffix(".")


def _start(cpus: int, stack: ExitStack) -> Services:
    """Start Ray, which ends with `stack`. Its own time limits are fixed, and too short for a cold or busy machine."""
    for tries_left in reversed(range(START_TRIES)):
        try:
            return stack.enter_context(_started_once(cpus))
        except Exception as error:
            cause = describe_start_error(error)
        if tries_left:
            _log.warning("Ray did not start: %s. Trying again.", cause)
    raise NightloopError(f"Ray did not start in {START_TRIES} tries: {cause}. Run again.")


@contextmanager
def _started_once(cpus: int) -> Iterator[Services]:
    """Make one try at starting Ray. If it fails it leaves no process and no file, so the next begins afresh."""
    import ray

    folder = _session_folder()
    with reaping(folder):
        bystanders = psutil.Process().children()
        try:
            init_ray(
                address="local",
                include_dashboard=False,
                num_cpus=cpus,
                num_gpus=0,
                resources={"TPU": 0},  # or finding a TPU would query Google's metadata host
                object_store_memory=_OBJECT_STORE_BYTES,
                log_to_driver=False,
                logging_level=logging.ERROR,
                _node_ip_address="127.0.0.1",
                _temp_dir=folder,
            )
            yield Services([child for child in psutil.Process().children() if child not in bystanders])
        finally:
            ray.shutdown()


def _session_folder() -> str:
    """Create a folder for Ray's sockets and logs."""
    too_long = len(os.fsencode(tempfile.gettempdir())) + len(f"/{_PREFIX}12345678") > _LONGEST_FOLDER
    if too_long and os.name == "posix":
        return tempfile.mkdtemp(prefix=_PREFIX, dir="/tmp")
    return tempfile.mkdtemp(prefix=_PREFIX)
