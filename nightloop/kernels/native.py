"""The compiled library that suits this processor, if the install could build one."""

import ctypes
import os
from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from nightloop.errors import InputError, suggest

BUILDS = ("avx512", "avx2", "portable")
OFF = "off"
P = ParamSpec("P")
R = TypeVar("R")


@cache
def usable_builds() -> dict[str, str]:
    """Their paths, best first."""
    best = torch.backends.cpu.get_cpu_capability().lower()
    names = BUILDS[BUILDS.index(best) if best in BUILDS else -1 :]
    return {name: str(spec.origin) for name in names if (spec := find_spec(f"{__package__}._{name}"))}


def build_in_use() -> str:
    choices = [*usable_builds(), OFF]
    if (name := os.environ.get("NIGHTLOOP_KERNELS", "").lower() or choices[0]) not in choices:
        raise InputError(f"NIGHTLOOP_KERNELS: this machine has no kernels {name!r}. {suggest(name, choices)}")
    return name


@cache
def kernel(build: str, name: str, arguments: int) -> Callable[..., None]:
    """Each argument is an int64_t, or the address of a contiguous tensor, or None."""
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arguments)((name, ctypes.CDLL(usable_builds()[build])))


def tuned(file: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """The function of the same name in kernels/FILE.py runs instead, if the first argument is fp32 on the CPU.

    It may return NotImplemented. An export leaves this decorator out.
    """

    def decorate(plain: Callable[P, R]) -> Callable[P, R]:
        fast = getattr(import_module(f"{__package__}.{file}"), plain.__name__)

        @wraps(plain)
        def choose(*arguments: P.args, **options: P.kwargs) -> R:
            first = arguments[0]
            fits = isinstance(first, Tensor) and first.is_cpu and first.dtype == torch.float32
            result = fast(*arguments, **options) if fits and build_in_use() != OFF else NotImplemented
            return plain(*arguments, **options) if result is NotImplemented else result

        return choose

    return decorate
