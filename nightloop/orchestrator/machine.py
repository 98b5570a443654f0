"""How much of this machine a search may use, and how it is shared out."""

import os
import runpy
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from nightloop.errors import InputError, NightloopError
from nightloop.runs.config import Workers

MEMORY_SHARE = 0.8
LEAST_WORKER_MEMORY = 1_500_000_000
_THREAD_POOLS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")


@dataclass(frozen=True)
class Seat:
    """What one worker gets."""

    threads: int
    memory: int
    gpu: int | None
    cpu_share: float = 1.0
    """Below 1 if the workers have more threads than the machine has cores."""
    gpu_name: str | None = None
    remote: bool = False

    @property
    def thread_limits(self) -> dict[str, str]:
        return dict.fromkeys(_THREAD_POOLS, str(self.threads))

    @property
    def visible_gpu(self) -> dict[str, str]:
        """How a command, which cannot be told its device, is kept to it. ROCm reads this variable too."""
        if self.gpu is None:
            return {}
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        return {"CUDA_VISIBLE_DEVICES": listed.split(",")[self.gpu] if listed else str(self.gpu)}


def usable_cores() -> int:
    """Physical cores, since two threads on one would slow each other's wall-clock trials."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    if quota := _container_limit("cpu.max"):
        limits.append(max(1, quota[0] // quota[1]))
    return min(limits)


def usable_memory() -> int:
    return min([psutil.virtual_memory().total, *_container_limit("memory.max")])


def _container_limit(name: str) -> list[int]:
    """The numbers in a cgroup file, or none if there is no such limit."""
    with suppress(OSError, ValueError):
        return [int(word) for word in Path("/sys/fs/cgroup", name).read_text().split()]
    return []


@contextmanager
def lease_gpus(ids: Sequence[str], most: int | None) -> Iterator[list[int]]:
    """The indices of up to `most` GPUs that no other nightloop job holds. A killed holder's lease ends with it."""
    with ExitStack() as leases:
        held: list[int] = []
        for index, gpu in enumerate(ids):
            if len(held) != most:
                with suppress(Timeout, PermissionError):
                    path = Path(tempfile.gettempdir(), f"nightloop-gpu-{gpu}.lock")
                    leases.enter_context(FileLock(path, timeout=0, mode=0o666))
                    held.append(index)
        if ids and not held:
            raise NightloopError("Every GPU is taken by another nightloop job. Wait for it, or set workers.gpus: 0.")
        yield held


@contextmanager
def take_seats(wanted: Workers) -> Iterator[list[Seat]]:
    gpus = {}
    if wanted.gpus != 0 and _may_have_gpus():
        from nightloop.training.hardware import gpu_names

        gpus = gpu_names()
    if wanted.gpus and not gpus:
        raise InputError("workers.gpus is 1, but torch sees no GPU. Write auto, or install a torch built for yours.")
    with lease_gpus(list(gpus), wanted.count) as held:
        names, seats = list(gpus.values()), share_out(wanted, usable_cores(), usable_memory(), held)
        yield [seat if seat.gpu is None else replace(seat, gpu_name=names[seat.gpu]) for seat in seats]


def share_out(wanted: Workers, cores: int, memory: int, gpus: Sequence[int], remote: bool = False) -> list[Seat]:
    memory = int(MEMORY_SHARE * memory)
    room = min(cores // wanted.cpus, memory // (wanted.memory or LEAST_WORKER_MEMORY))
    # Workers on unlike devices could not be compared, so with GPUs there is none on the CPU.
    devices: Sequence[int | None] = gpus or [None] * (wanted.count or max(1, room))
    share, each = min(1.0, cores / (len(devices) * wanted.cpus)), wanted.memory or memory // len(devices)
    return [Seat(wanted.cpus, each, gpu, share, remote=remote) for gpu in devices]


def _may_have_gpus() -> bool:
    """Torch takes seconds to load, so it is asked only if it is built for GPUs and there may be a driver."""
    spec = find_spec("torch")
    assert spec and spec.origin
    built = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    drivers = (Path("/dev", name) for name in ("nvidiactl", "kfd", "dxg", "nvmap"))  # NVIDIA, AMD, WSL, Jetson
    loaded = Path("/proc/driver/nvidia")  # its device files may be made on first use
    return bool(built.get("cuda") or built.get("hip")) and (
        sys.platform != "linux" or any(map(Path.exists, [*drivers, loaded]))
    )


@contextmanager
def take_one_seat(wanted: Workers, threads: int | None = None) -> Iterator[Seat]:
    """For work outside a search. It has every core, unless told otherwise."""
    with take_seats(wanted.model_copy(update={"count": 1, "cpus": threads or usable_cores()})) as [seat]:
        yield seat
