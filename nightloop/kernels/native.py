"""Loads the compiled library that suits this processor, calls it, and puts its kernels in place of plain operators."""

import ctypes
import os
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any, ParamSpec, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nightloop.errors import InputError, NightloopError, suggest
from nightloop.kernels import gpu
from nightloop.kernels.digest import sources_digest

BUILDS = ("avx512", "avx2", "portable")
"""The instruction sets that the library is compiled for, best first."""
OFF = "off"
BAND = 64
"""The rows that a thread takes at a time, as in scalar.h."""
WIDEST_VECTOR = 16
"""The floats in a vector of the best build, as in vector.h."""
NORM_EPS = 1e-5
"""What `unit_rms` adds to a mean square by default."""
P = ParamSpec("P")
R = TypeVar("R")
_PLAIN_TYPES = (Tensor, nn.Parameter)
_C_TYPES = {torch.float32, torch.bfloat16, torch.int64, torch.int32, torch.int16, torch.bool}
_SILU, _GELU, _GELU_NEW, _TANH, _RELU2 = range(5)
"""The activations, numbered as in scalar.h."""
RECORDER: ContextVar[Callable[..., Any] | None] = ContextVar("recorder", default=None)
"""While a step is recorded for replay, this is given every tuned operator's plain version and its arguments."""


@cache
def usable_builds() -> dict[str, str]:
    """Find the builds that the install made and this processor can run. Give their paths by name, best first."""
    best = torch.backends.cpu.get_cpu_capability().lower()
    if best not in BUILDS:
        best = "portable"
    paths = {}
    for name in BUILDS[BUILDS.index(best) :]:
        spec = find_spec(f"{__package__}._{name}")
        if spec:
            paths[name] = str(spec.origin)
    return paths


def build_in_use() -> str:
    """Name the build that NIGHTLOOP_KERNELS asks for, or else the best usable one. OFF means none."""
    choices = [*usable_builds(), OFF]
    name = _requested_build() or choices[0]
    if name not in choices:
        raise InputError(f"NIGHTLOOP_KERNELS: this machine has no kernels {name!r}. {suggest(name, choices)}")
    if name != OFF:
        _library(name)  # so that a stale build is refused before any trial is blamed for it
    return name


def gpu_kernels_in_use() -> bool:
    return _requested_build() != OFF and not gpu.why_unusable()


def _requested_build() -> str:
    return os.environ.get("NIGHTLOOP_KERNELS", "").lower()


@cache
def _library(build: str) -> ctypes.CDLL:
    """Load a build. One from other sources, as after a `git pull`, would misread its arguments and corrupt memory."""
    library = ctypes.CDLL(usable_builds()[build])
    built_from = ctypes.c_uint32(library.sources_digest()).value if hasattr(library, "sources_digest") else None
    if built_from != sources_digest():
        raise NightloopError(
            "The C kernels were built from other code than this. Install nightloop again, "
            f"or set NIGHTLOOP_KERNELS={OFF} to do without them."
        )
    return library


def c_function(name: str, result: Any, *arguments: Any, quick: bool = False) -> Any:
    """Give a C function with these ctypes, to call without `run`'s overhead. It is None if no build is in use.

    A `quick` one keeps Python's lock, since getting that back from another thread would take longer than the call.
    """
    build = build_in_use()
    if build == OFF:
        return None
    prototype = ctypes.PYFUNCTYPE if quick else ctypes.CFUNCTYPE
    return prototype(result, *arguments)((name, _library(build)))


def run(name: str, *arguments: Tensor | float | None, build: str | None = None) -> None:
    """Call a C function, with the number of threads as its last argument."""
    function = getattr(_library(build or build_in_use()), name)
    function(*map(for_c, (*arguments, torch.get_num_threads())))


def for_c(value: Tensor | float | None) -> Any:
    """Convert an argument: a tensor to a pointer, None to NULL, a float to a float, and an int to an int64_t."""
    if isinstance(value, Tensor):
        if not (value.is_cpu and value.is_contiguous() and value.dtype in _C_TYPES):
            raise ValueError(f"a kernel cannot take {value.dtype} on {value.device}, with strides {value.stride()}")
        return ctypes.c_void_p(value.data_ptr())
    if value is None:
        return None
    if isinstance(value, float):
        return ctypes.c_float(value)
    return ctypes.c_int64(value)


def dense(x: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Make a tensor contiguous and fp32, as C wants it. Some kernels take bf16 too.

    Given a shape, the tensor is broadcast to it or refused, because C would read past one that is too small.
    """
    if type(x) not in _PLAIN_TYPES:  # a subclass, such as that of deferred logits, may have no memory behind it
        x = x.clone()
    if shape and x.shape != shape:
        x = x.expand(shape)
    return x.to(dtype).contiguous()


def is_dense(x: Tensor) -> bool:
    """Tell whether C can work on a tensor in place, as an array of floats."""
    return x.layout == torch.strided and x.is_cpu and x.is_contiguous() and x.dtype == torch.float32


def are_indices(integers: Tensor, size: int) -> bool:
    """Tell whether there are any integers, and C may use each as an index of an array of that size."""
    if not integers.numel():
        return False
    lowest, highest = integers.aminmax()
    return int(lowest) >= 0 and int(highest) < size


def is_bf16(x: Tensor) -> bool:
    return x.dtype == torch.bfloat16


def product_precision() -> torch.dtype:
    """Return the type that autocast gives the operands of a product on the CPU."""
    return torch.bfloat16 if torch.is_autocast_enabled("cpu") else torch.float32


def in_whole_vectors(x: Tensor, axes: int = 1) -> Tensor:
    """Make a tensor dense, and pad its last axes with zeros to a whole number of vectors."""
    padding = []
    for size in reversed(x.shape[-axes:]):
        padding += [0, -size % WIDEST_VECTOR]
    if any(padding):
        x = F.pad(x, padding)
    return dense(x)


def activation_kind(act: nn.Module) -> int | None:
    """Return the number by which C knows an activation, or None if C does not have it."""
    if type(act) is nn.GELU:
        return _GELU_NEW if act.approximate == "tanh" else _GELU
    if type(act).__name__ == "SquaredRelu":  # by name, as an export has its own class
        return _RELU2
    return {nn.SiLU: _SILU, nn.Tanh: _TANH}.get(type(act))


def has_hooks(model: nn.Module) -> bool:
    """Tell whether any of its modules has a forward hook, which C would not call in that module's place."""
    return any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def tuned(file: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorate a plain operator, so that a kernel of the same name runs instead where it can.

    The kernel in kernels/FILE.py runs if the first argument is fp32 or int64 on the CPU. It also runs for bf16 under
    autocast, and may then give fp32. On a GPU the one in kernels/gpu/FILE.py runs. Either may be missing, or return
    NotImplemented. An export leaves this decorator out.
    """

    def decorate(plain: Callable[P, R]) -> Callable[P, R]:
        cpu_kernel = getattr(import_module(f"{__package__}.{file}"), plain.__name__, None)

        def kernel_for(x: Any) -> Callable[P, R] | None:
            if torch.compiler.is_compiling() or type(x) not in _PLAIN_TYPES or not x.numel():
                return None
            if _suits_c(x) and build_in_use() != OFF:
                return cpu_kernel
            if x.is_cuda and x.dtype in gpu.TYPES and gpu_kernels_in_use():
                return gpu.kernel_named(file, plain.__name__)
            return None

        @wraps(plain)
        def choose(*arguments: P.args, **options: P.kwargs) -> R:
            recorder = None if torch.compiler.is_compiling() else RECORDER.get()
            if recorder:
                return recorder(plain, *arguments, **options)
            kernel = kernel_for(arguments[0])
            if kernel:
                result = kernel(*arguments, **options)
                if result is not NotImplemented:
                    return result
            return plain(*arguments, **options)

        return choose

    return decorate


def _suits_c(x: Tensor) -> bool:
    if not x.is_cpu:
        return False
    return x.dtype in (torch.float32, torch.int64) or (x.dtype == torch.bfloat16 and torch.is_autocast_enabled("cpu"))
