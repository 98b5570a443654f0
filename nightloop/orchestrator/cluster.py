"""A private Ray on this machine: on loopback only, in contact with nobody, and gone when we are."""

import logging
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

_PREFIX = "nightloop-"
_LONGEST_FOLDER = 39  # Ray appends 64 bytes to make socket paths, which macOS caps at 103


@contextmanager
def local_ray(cpus: int) -> Iterator[None]:
    """Enter on the main thread, before anything imports Ray: its processes die with the thread that started them."""
    os.environ.update(
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # despite its name, this is what keeps Linux on loopback too
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
        RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO="0",  # GPUs are leased by us, so Ray must leave them visible
        RAY_AUTH_MODE="token",  # other users of the machine can reach loopback
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_ROTATION_MAX_BYTES=str(2**24),
        RAY_ROTATION_BACKUP_COUNT="1",
    )
    for name in ("RAY_ADDRESS", "RAY_REDIS_ADDRESS"):
        os.environ.pop(name, None)
    import ray
    import ray._private.node

    # That process asks cloud metadata addresses who it is, whatever the settings say. Actors do not need it.
    ray._private.node.Node.start_api_server = lambda self, **options: None  # type: ignore[method-assign]
    with _session_folder() as folder:
        try:
            ray.init(
                address="local",
                include_dashboard=False,
                num_cpus=cpus,
                num_gpus=0,
                resources={"TPU": 0},  # or finding a TPU would query Google's metadata host
                object_store_memory=80 * 2**20,
                log_to_driver=False,
                logging_level=logging.ERROR,
                _node_ip_address="127.0.0.1",
                _temp_dir=str(folder),
            )
            yield
        finally:
            ray.shutdown()


@contextmanager
def _session_folder() -> Iterator[Path]:
    """A folder for Ray's sockets and logs. Those of killed engines are swept up on the way."""
    parent = Path(tempfile.gettempdir())
    if os.name == "posix" and len(bytes(parent / f"{_PREFIX}12345678")) > _LONGEST_FOLDER:
        parent = Path("/tmp")
    for session in parent.glob(f"{_PREFIX}????????/session_latest"):
        with suppress(Timeout, OSError), FileLock(session.parent / "owner.lock", timeout=0):
            shutil.rmtree(session.parent)
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True) as folder,
        FileLock(Path(folder, "owner.lock")),
    ):
        yield Path(folder)
