"""C structs whose every field is a pointer or an int64_t, for kernels with too many arguments to list."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from nightloop.kernels.native import for_c


def struct_of(fields: Iterable[Any]) -> Tensor:
    """Lay tensors, ints and None out in order. A tuple or list is a struct within it.

    The caller keeps the tensors alive while C uses it.
    """
    return torch.tensor(list(_words(fields)), device="cpu")


def _words(fields: Iterable[Any]) -> Iterator[int]:
    for field in fields:
        if isinstance(field, tuple | list):
            yield from _words(field)
        elif field is None:
            yield 0
        else:
            yield for_c(field).value or 0
