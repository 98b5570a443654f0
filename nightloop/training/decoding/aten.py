"""Translates torch's own operators, by their names in ATen. One that is missing here still works, through Python.

A rewrite says an operator in terms of simpler ones, which are then recorded. An emitter adds the instructions that
compute `out`, torch's own result. Either returns NotImplemented for arguments that it does not take.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nightloop.training.decoding.tape import Tape

FEW = 16
"""Running sums and rankings take the square of their length in steps, so only short ones are done in C."""


def _pad(x: Tensor, padding: Sequence[int], value: float = 0) -> Tensor:
    if min(padding) < 0:
        return NotImplemented
    for axis, before, after in zip(range(-1, -x.ndim - 1, -1), padding[::2], padding[1::2], strict=False):
        if before or after:
            sides = [x.new_full((*x.shape[:axis], size, *x.shape[axis:][1:]), value) for size in (before, after)]
            x = torch.cat([sides[0], x, sides[1]], axis)
    return x.clone()


def _flip(x: Tensor, axes: Sequence[int]) -> Tensor:
    for axis in axes:
        x = x.index_select(axis, torch.arange(x.shape[axis]).flip(0))
    return x


def _roll(x: Tensor, shifts: Sequence[int], axes: Sequence[int] = ()) -> Tensor:
    if len(axes) != 1:
        return NotImplemented
    return x.index_select(axes[0], torch.arange(x.shape[axes[0]]).roll(shifts[0]))


def _cumsum(x: Tensor, axis: int, dtype: torch.dtype | None = None) -> Tensor:
    length = x.shape[axis]
    if length > FEW or dtype:
        return NotImplemented
    reaches = torch.ones(length, length, dtype=torch.bool).tril()
    return x.movedim(axis, -1)[..., None, :].where(reaches, 0).sum(-1).movedim(-1, axis).contiguous()


def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    if low is not None:
        x = x.maximum(torch.as_tensor(low))
    return x if high is None else x.minimum(torch.as_tensor(high))


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
    if len(shape) != 1:
        return NotImplemented
    mean = x.mean(-1, keepdim=True)
    centred = x - mean
    scale = 1 / (centred.square().mean(-1, keepdim=True) + eps).sqrt()
    y = centred * scale
    if weight is not None:
        y = y * weight
    return y if bias is None else y + bias, mean, scale


def _mean(x: Tensor, *arguments: Any, **options: Any) -> Tensor:
    total = x.sum(*arguments, **options)
    return total / (x.numel() // total.numel())


def _norm(x: Tensor, order: float = 2, axes: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return x.square().sum(axes, keepdim).sqrt() if order == 2 and not dtype else NotImplemented


def _prod(x: Tensor, axis: int | None = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return x.sum(axis, keepdim) if axis is not None and x.shape[axis] == 1 and not dtype else NotImplemented


def _solve_triangular(a: Tensor, b: Tensor, unitriangular: bool = False, **options: Any) -> Tensor:
    return b.clone() if unitriangular and a.shape[-1] == 1 else NotImplemented


def _add_product(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = torch.mm(a, b) if a.ndim == 2 else torch.bmm(a, b)
    return bias.add(product, alpha=alpha) if beta == 1 else NotImplemented


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    [first, *later] = indices
    if later or first is None or first.dtype != torch.int64:
        return NotImplemented
    return x.index_select(0, first.flatten().remainder(len(x))).view(*first.shape, *x.shape[1:])


REWRITES: dict[str, Callable[..., Any]] = {
    "addcmul": lambda x, a, b, value=1: x.add(a * b, alpha=value),
    "addmm": _add_product,
    "baddbmm": _add_product,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "constant_pad_nd": _pad,
    "cumsum": _cumsum,
    "embedding": lambda table, ids, *unused: table.index_select(0, ids.flatten()).view(*ids.shape, -1),
    "flip": _flip,
    "index": _index,
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "linalg_solve_triangular": _solve_triangular,
    "linalg_vector_norm": _norm,
    "mean": _mean,
    "mv": lambda matrix, vector: torch.mm(matrix, vector[:, None])[:, 0],
    "native_layer_norm": _layer_norm,
    "neg": lambda x: x * -1,
    "pow": lambda x, power: x * x if isinstance(power, int | float) and power == 2 else NotImplemented,
    "prod": _prod,
    "reciprocal": lambda x: torch.ones(()) / x,
    "relu": lambda x: x.clamp(min=0),
    "roll": _roll,
    "rsub": lambda x, other, alpha=1: x * -alpha + other,
    "stack": lambda tensors, axis=0: torch.cat([x.unsqueeze(axis) for x in tensors], axis),
    "tril": lambda x, diagonal=0: x.where(torch.ones(x.shape[-2:], dtype=torch.bool).tril(diagonal), 0),
}


def _float_map(name: str, tape: Tape, out: Tensor, x: Tensor) -> Any:
    return tape.emit(name, out, tape.cast(x, torch.float32))


def _pair_map(name: str, kinds: str, tape: Tape, out: Tensor, a: Any, b: Any, alpha: float = 1, **options: Any) -> Any:
    """Emit an operator on two numbers. `kinds` says whether C has it for floats, for integers, or for both."""
    is_float = out.is_floating_point() or torch.result_type(a, b).is_floating_point
    if ("float" if is_float else "integer") not in kinds or any(options.values()):
        return NotImplemented
    dtype = torch.float32 if is_float else torch.int64
    prefix = "" if is_float else "INTEGER_"
    a = tape.cast(a, dtype)
    b = tape.cast(b, dtype)
    if alpha != 1:
        b = tape.emit(f"{prefix}MUL", torch.zeros(b.shape, dtype=dtype), b, tape.cast(alpha, dtype))
    if out.dtype == dtype:
        return tape.emit(prefix + name, out, a, b)
    return tape.emit("COPY", out, tape.emit(prefix + name, torch.zeros(out.shape, dtype=dtype), a, b))


def _swapped(name: str, tape: Tape, out: Tensor, a: Any, b: Any) -> Any:
    return _pair_map(name, "float integer", tape, out, b, a)


def _gelu(tape: Tape, out: Tensor, x: Tensor, approximate: str = "none") -> Any:
    return tape.emit("GELU_NEW" if approximate == "tanh" else "GELU", out, x)


def _softplus(tape: Tape, out: Tensor, x: Tensor, *unusual: float) -> Any:
    return NotImplemented if unusual else tape.emit("SOFTPLUS", out, x)


def _copy(tape: Tape, out: Tensor, x: Tensor, **options: Any) -> Any:
    return tape.emit("COPY", out, x)


def _cat(tape: Tape, out: Tensor, tensors: Sequence[Tensor], axis: int = 0) -> Any:
    parts = [x for x in tensors if x.numel()]
    for target, part in zip(out.split([part.shape[axis] for part in parts], axis), parts, strict=True):
        tape.emit("COPY", target, part)
    return out


def _where(tape: Tape, out: Tensor, condition: Tensor, a: Tensor, b: Tensor) -> Any:
    return tape.emit("WHERE", out, condition, tape.cast(a, out.dtype), tape.cast(b, out.dtype))


def _gather(tape: Tape, out: Tensor, x: Tensor, axis: int, index: Tensor, **options: Any) -> Any:
    if index.dtype != torch.int64:
        return NotImplemented
    return tape.emit("GATHER", out, x.narrow(axis, 0, 1), index, numbers=(x.shape[axis], x.stride(axis)))


def _index_select(tape: Tape, out: Tensor, x: Tensor, axis: int, index: Tensor) -> Any:
    along_axis = index.view(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    return _gather(tape, out, x, axis, along_axis)


def _sum(tape: Tape, out: Tensor, x: Tensor, axes: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    if not axes or len(axes) > 1 or not x.numel():
        return NotImplemented
    [axis] = axes
    x = tape.cast(x, out.dtype)
    first_terms = x.narrow(axis, 0, 1) if keepdim else x.select(axis, 0)
    return tape.emit("SUM", out, first_terms, numbers=(x.shape[axis], x.stride(axis)))


def _softmax(tape: Tape, out: Tensor, x: Tensor, axis: int, half_to_float: bool) -> Any:
    rows = tape.dense(x.movedim(axis, -1))
    target = out.movedim(axis, -1)
    if target.stride(-1) == 1:
        return tape.emit("SOFTMAX", target, rows, rows=True)
    return tape.emit("COPY", target, tape.emit("SOFTMAX", torch.zeros(rows.shape), rows, rows=True))


def _topk(tape: Tape, out: Any, x: Tensor, k: int, axis: int = -1, largest: bool = True, *unused: Any) -> Any:
    values, indices = out
    if k > FEW or axis not in (-1, x.ndim - 1) or not largest or x.dtype != torch.float32:
        return NotImplemented
    tape.emit("TOP_INDICES", indices, tape.dense(x), numbers=(x.shape[-1],), rows=True)
    return _gather(tape, values, x, -1, indices)


def _product(tape: Tape, out: Tensor, a: Tensor, b: Tensor) -> Any:
    if out.dtype != torch.float32 or not out.is_contiguous() or not a.numel():
        return NotImplemented
    depth = a.shape[-1]
    if b.ndim == 2 and not tape.is_variable(b):
        return tape.emit("LINEAR", out, tape.dense(a), tape.packed(b), numbers=(depth,), rows=True)
    return tape.emit("MATMUL", out, a, b[..., :1, :], numbers=(depth, a.stride(-1), b.stride(-2)), rows=True)


_FLOAT_MAPS = ("exp", "log", "log1p", "sqrt", "sin", "cos", "sigmoid", "silu", "tanh")
_PAIR_MAPS = ("add", "sub", "mul", "maximum", "minimum", "lt", "le", "eq", "ne")
EMITTERS: dict[str, Callable[..., Any]] = {
    **{name: partial(_float_map, name.upper()) for name in _FLOAT_MAPS},
    **{name: partial(_pair_map, name.upper(), "float integer") for name in _PAIR_MAPS},
    "gt": partial(_swapped, "LT"),
    "ge": partial(_swapped, "LE"),
    "div": partial(_pair_map, "DIV", "float"),
    "floor_divide": partial(_pair_map, "FLOOR_DIVIDE", "integer"),
    "remainder": partial(_pair_map, "REMAINDER", "integer"),
    "bitwise_and": partial(_pair_map, "AND", "integer"),
    "bitwise_xor": partial(_pair_map, "XOR", "integer"),
    "__rshift__": partial(_pair_map, "SHIFT_RIGHT", "integer"),
    "gelu": _gelu,
    "softplus": _softplus,
    "clone": _copy,
    "_to_copy": _copy,
    "cat": _cat,
    "where": _where,
    "gather": _gather,
    "index_select": _index_select,
    "sum": _sum,
    "_softmax": _softmax,
    "topk": _topk,
    "mm": _product,
    "bmm": _product,
}
