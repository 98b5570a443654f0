"""Which device and precision a trial uses, and how its hardware is described."""

import ctypes
import os
import platform
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from nightloop.kernels.native import BUILDS, build_in_use, gpu_kernels_in_use
from nightloop.system.cpu import cpu_info, cpu_name
from nightloop.training.gpu import GpuTimer, native_precision

# From glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
KERNELS_EDITION = 2
"""It goes up with a release whose C kernels are much faster, as timed scores from before would seem worse for that."""


@dataclass(frozen=True)
class Hardware:
    """The device that this process trains on, and its precision."""

    device: torch.device
    precision: torch.dtype
    """That of the matrix products. Weights, the optimiser's state and the loss stay in fp32."""
    slowdown: Callable[[], float] | None = None
    """On a GPU: how many times longer work takes just now, for the turns that other programs get."""

    @classmethod
    def take(cls, threads: int, gpu: int | None = None) -> "Hardware":
        """Set this process up to train. bf16 is used only where it is native: emulated, it is far slower."""
        torch.set_num_threads(threads)
        torch.set_flush_denormal(True)  # vanishing gradients would otherwise slow a CPU many times over
        _keep_freed_memory()
        if gpu is None:
            return cls(device=torch.device("cpu"), precision=_cpu_precision())
        os.environ.setdefault("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL", "1")  # or a Radeon has no fused attention
        device = torch.device("cuda", gpu)
        torch.cuda.set_device(device)
        torch.backends.cuda.enable_cudnn_sdp(False)  # it would plan anew for every shape, on the trial's clock
        torch.backends.cudnn.allow_tf32 = False  # the audits rely on fp32 being exact
        return cls(device=device, precision=native_precision(device), slowdown=GpuTimer(device).slowdown)

    @property
    def is_bf16(self) -> bool:
        return self.precision == torch.bfloat16

    def autocast(self, enabled: bool = True) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=enabled and self.is_bf16)

    def memory(self, host_share: int) -> int:
        """The bytes that a trial's tensors may take."""
        if self.device.type == "cpu":
            return host_share
        return torch.cuda.get_device_properties(self.device).total_memory

    def describe(self) -> dict[str, Any]:
        """What the ledger records of it with each trial."""
        description: dict[str, Any] = {
            "device": cpu_name() if self.device.type == "cpu" else torch.cuda.get_device_name(self.device),
            "precision": "bf16" if self.is_bf16 else "fp32",
            "threads": torch.get_num_threads(),
            "kernels": self._kernels(),
            "torch": str(torch.__version__),
        }
        if description["kernels"] in BUILDS:
            description["kernels_edition"] = KERNELS_EDITION
        return description

    def _kernels(self) -> str:
        if self.device.type == "cpu":
            return build_in_use()
        return "triton" if gpu_kernels_in_use() else self.device.type


def _cpu_precision() -> torch.dtype:
    flags = cpu_info().get("flags", "").split()
    has_bf16 = "avx512_bf16" in flags or "amx_bf16" in flags
    if has_bf16 and torch.backends.mkldnn.is_available():
        return torch.bfloat16
    return torch.float32


def _keep_freed_memory() -> None:
    """Stops glibc from handing each step's tensors back to the system, for the next to fault every page in again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**30)
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**25)
