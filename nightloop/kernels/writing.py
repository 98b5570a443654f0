"""The loop of writing.c, as C lays it out."""

import ctypes
from collections.abc import Callable
from ctypes import c_double, c_int64, c_void_p

from nightloop.kernels.native import c_function


class Text(ctypes.Structure):
    _fields_ = (("lane", c_void_p), ("sampler", c_void_p), ("next_id", c_void_p), ("unread", c_int64))


def write_function() -> Callable[..., int] | None:
    """Give `write_texts(instructions, length, token_index, texts, count, most_steps, seconds, interrupted, threads)`.

    It is None without the kernels.
    """
    arguments = (c_void_p, c_int64, c_int64, c_void_p, c_int64, c_int64, c_double, c_void_p, c_int64)
    return c_function("write_texts", c_int64, *arguments)
