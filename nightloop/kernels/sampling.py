"""The sampler of sampling.c, as C lays it out."""

import ctypes
from collections.abc import Callable
from ctypes import c_double, c_int64, c_void_p

from nightloop.kernels.native import c_function


class Rules(ctypes.Structure):
    """One text's settings, how far it has come, and the addresses of its arrays."""

    _fields_ = (
        *((name, c_double) for name in ("temperature", "top_p", "repetition_penalty", "copy_cost")),
        *((name, c_int64) for name in ("top_k", "vocab_size", "context", "prompt_tokens", "longest_copy")),
        *((name, c_int64) for name in ("max_tokens", "count", "state")),
        *((name, c_void_p) for name in ("logits", "uniforms", "transitions", "ids", "scores", "copied", "heap")),
    )


def draw_function() -> Callable[..., int] | None:
    """Give `append_token(rules)`, or None without the kernels."""
    return c_function("append_token", c_int64, c_void_p, quick=True)
