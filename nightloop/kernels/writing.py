"""The loop of writing.c."""

from collections.abc import Callable
from ctypes import c_double, c_int64, c_void_p

from nightloop.kernels.native import c_function


def write_function() -> Callable[..., int] | None:
    """Give `write_tokens`, or None without the kernels."""
    tape = (c_void_p, c_int64, c_int64)  # its instructions, their number, and the token's index in a lane
    texts = (c_void_p, c_void_p, c_int64)  # their lanes, their samplers, and their number
    limits = (c_int64, c_double, c_void_p)  # the most steps, the seconds, and the flag that interrupts
    return c_function("write_tokens", c_int64, *tape, *texts, *limits, c_int64)
