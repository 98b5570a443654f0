"""The instructions that replay.c runs, as C lays them out."""

import ctypes
from collections.abc import Callable
from ctypes import c_char_p, c_double, c_int, c_int32, c_int64, c_void_p

import torch
import torch.nn.functional as F
from torch import Tensor

from nightloop.kernels.native import c_function

OUTER_AXES = 3
"""An instruction works row by row, and its rows lie along this many axes."""
MOST_OPERANDS = 6
PANEL = 32
"""The columns of a packed matrix that lie side by side."""
WEIGHTS_FOR_THREADS = 2**19
"""Threads share a matrix from this size on."""
TYPES = {torch.float32: 0, torch.int64: 1, torch.int32: 2, torch.bool: 3}
CONSTANT, IN_LANE, IN_STATE = range(3)
"""Where an operand is. The last is the lane that a prompt is read into, which all its tokens share."""


class Operand(ctypes.Structure):
    _fields_ = (
        ("address", c_int64),
        ("home", c_int32),
        ("type", c_int32),
        ("strides", c_int32 * OUTER_AXES),
        ("step", c_int32),
    )


class Instruction(ctypes.Structure):
    _fields_ = (
        ("code", c_int32),
        ("count", c_int32),
        ("sizes", c_int32 * OUTER_AXES),
        ("width", c_int32),
        ("numbers", c_int64 * 3),
        ("scalar", c_double),
        ("operands", Operand * MOST_OPERANDS),
    )


def instruction_codes() -> dict[str, int]:
    names = c_function("instruction_names", c_char_p)().decode().split()
    return {name: code for code, name in enumerate(names)}


def replay_function() -> Callable[..., int] | None:
    """Give `replay(instructions, length, lanes, n_lanes, threads)`, or None without the kernels."""
    return c_function("replay", c_int, c_void_p, c_int64, c_void_p, c_int64, c_int64)


def prompt_function() -> Callable[..., int] | None:
    """Give `replay_prompt(instructions, ends, n_ends, lane_size, token_index, state, ids, count, threads)`, or None."""
    arguments = (c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p, c_void_p, c_int64, c_int64)
    return c_function("replay_prompt", c_int, *arguments)


def packed(matrices: Tensor) -> Tensor:
    """Lay out matrices [..., depth, columns] as [..., panels, depth, PANEL], the order in which C reads them."""
    padded = F.pad(matrices, (0, -matrices.shape[-1] % PANEL))
    return padded.unflatten(-1, (-1, PANEL)).transpose(-2, -3).contiguous()
