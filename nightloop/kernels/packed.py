"""Matrices that C lays out once for many small products, as in packed.h."""

from typing import NamedTuple

import torch
from torch import Tensor

from nightloop.kernels.native import WIDEST_VECTOR, dense

WIDEST_STRIP = 2 * WIDEST_VECTOR


class Packed(NamedTuple):
    """The struct `packed`."""

    source: Tensor
    down: int
    rows: int
    columns: int
    is_bf16: bool
    room: Tensor


def room_for(rows: int, columns: int) -> int:
    """Count the floats that a packed matrix takes, whether it is turned or not."""
    return (rows + -rows % WIDEST_STRIP) * (columns + -columns % WIDEST_STRIP)


def packed(matrix: Tensor, rows: int, columns: int, precision: torch.dtype) -> Packed:
    """Make room for a matrix, which must have this shape."""
    source = dense(matrix, rows, columns)
    return Packed(
        source=source,
        down=columns,
        rows=rows,
        columns=columns,
        is_bf16=precision == torch.bfloat16,
        room=source.new_empty(room_for(rows, columns)),
    )
