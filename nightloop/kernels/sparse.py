"""The product with a connectome's fixed sparse matrix. sweep.c describes its methods: pairs, rows, spikes and tiles."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nightloop.kernels.native import build_in_use, run

PANEL = 32
"""The rows of the batch that are taken together, as in sweep.c."""
TILE_BITS = 12
"""A tile has 2 ** TILE_BITS targets, as in sweep.c."""
FITS_CACHE = 8192
"""Up to this many neurons, a whole panel stays in a core's own cache."""
MOST_NEURONS = 2 ** (31 - TILE_BITS)
MOST_EDGES = 2**31 - 1
SLICE = 8
"""The targets that the method `pairs` takes together, as in sweep.c."""
FEW_ROWS = 6
"""Up to this batch, two rows at a time are quicker than one panel."""
NOTHING, PAIRS, ROWS, SPIKES, TILES = range(5)
"""The methods, numbered as in sweep.h."""
Product = Callable[[Tensor, Tensor | None, bool], Tensor]


class EdgeGroups(NamedTuple):
    """Edges sorted into groups. Group i is edges[starts[i] : starts[i + 1]], with the weights in the same order."""

    starts: Tensor
    edges: Tensor
    weights: Tensor


class Method(NamedTuple):
    """One way to sweep a graph, with the edges as it wants them."""

    number: int
    edges: EdgeGroups | tuple[None, None, None]
    neurons: int

    @property
    def room(self) -> int:
        """The floats of scratch space that it needs."""
        if self.number == TILES:  # each thread sums into a tile of its own
            return PANEL * (self.neurons + (torch.get_num_threads() << TILE_BITS))
        return PANEL * self.neurons

    def scratch(self) -> Tensor:
        return torch.empty(self.room, dtype=torch.float32)


NO_SWEEP = Method(NOTHING, edges=(None, None, None), neurons=0)


def _multiply(
    x: Tensor, gain: Tensor | None, build: str, method: int, starts: Tensor, edges: Tensor, weights: Tensor
) -> Tensor:
    batch, neurons = x.shape
    y = torch.empty_like(x)
    scratch = Method(method, EdgeGroups(starts, edges, weights), neurons).scratch()
    run("sweep_by", method, y, x, gain, starts, edges, weights, scratch, neurons, batch, build=build)
    return y


_OPERATOR = torch.library.custom_op("nightloop::sparse_product", _multiply, mutates_args=(), device_types="cpu")
"""`_multiply` in a form that torch.compile can trace."""
_OPERATOR.register_fake(lambda x, *rest: torch.empty_like(x))


class Sweep:
    """The product with one matrix. It is called with x [B, neurons], a gain, and whether x is all 0 or 1."""

    def __init__(self, weights: Tensor, targets: Tensor, sources: Tensor, neurons: int) -> None:
        require_edges_within(neurons, weights, targets, sources)
        self.neurons = neurons
        self._build = build_in_use()
        by_target = grouped(targets, neurons, sources, weights)
        self._for_spikes = Method(SPIKES, by_target, neurons)
        self._for_few_rows = None
        if neurons > FITS_CACHE:
            self._for_rates = Method(TILES, _grouped_by_tile(weights, targets, sources, neurons), neurons)
        else:
            self._for_rates = Method(ROWS, by_target, neurons)
            self._for_few_rows = Method(PAIRS, _sliced(by_target, neurons), neurons)

    def method_for(self, batch: int, spikes: bool) -> Method:
        if self._for_few_rows is not None and batch <= FEW_ROWS:
            return self._for_few_rows
        return self._for_spikes if spikes else self._for_rates

    def __call__(self, x: Tensor, gain: Tensor | None, spikes: bool) -> Tensor:
        _require_rows(x, x.shape[1:], self.neurons)
        if gain is not None:
            _require_rows(gain, gain.shape, self.neurons)
            gain = gain.contiguous()
        method = self.method_for(len(x), spikes)
        # On a small graph, the dispatcher would cost a third as much as the product.
        multiply: Any = _OPERATOR if torch.compiler.is_compiling() else _multiply
        return multiply(x.contiguous(), gain, self._build, method.number, *method.edges)


def sparse_product(weights: Tensor, targets: Tensor, sources: Tensor, neurons: int) -> Sweep:
    if neurons > MOST_NEURONS or len(weights) > MOST_EDGES:
        return NotImplemented
    return Sweep(weights, targets, sources, neurons)


def _require_rows(tensor: Tensor, row_shape: torch.Size, neurons: int) -> None:
    if row_shape != (neurons,) or tensor.dtype != torch.float32 or not tensor.is_cpu:
        raise ValueError(f"a sweep takes rows of {neurons} values in fp32, on the CPU")


def require_edges_within(neurons: int, weights: Tensor, targets: Tensor, sources: Tensor) -> None:
    """Refuse an edge that would lead a kernel outside its tensors."""
    for ends in (targets, sources):
        if ends.shape != weights.shape or (len(ends) and not 0 <= ends.min() <= ends.max() < neurons):
            raise ValueError(f"an edge does not join two of the {neurons} neurons")


def _grouped_by_tile(weights: Tensor, targets: Tensor, sources: Tensor, neurons: int) -> EdgeGroups:
    """Group the edges by their target's tile. An edge is one number: its source, then its target within the tile."""
    codes, order = ((sources << TILE_BITS) | (targets % 2**TILE_BITS)).sort()
    tiles = (targets >> TILE_BITS)[order]
    return grouped(tiles, 1 + (neurons >> TILE_BITS), codes, weights[order])


def _sliced(by_target: EdgeGroups, neurons: int) -> EdgeGroups:
    """Lay the edges out in slices of lines, as `sweep_pairs` describes. Group i is the lines of slice i."""
    degrees = by_target.starts.diff().long()
    sorted_degrees, order = degrees.sort(descending=True, stable=True)
    depths = sorted_degrees[::SLICE]
    starts = F.pad((1 + depths + depths % 2).cumsum(0), (1, 0))
    rank = order.argsort()
    heads = SLICE * starts[rank // SLICE] + rank % SLICE  # where each target is listed

    targets = torch.repeat_interleave(degrees)
    number_at_target = torch.arange(len(targets)) - by_target.starts[targets]
    places = heads[targets] + SLICE * (1 + number_at_target)
    lines = torch.full((SLICE * int(starts[-1]),), neurons, dtype=torch.int16)
    lines[heads] = torch.arange(neurons, dtype=torch.int16)
    lines[places] = by_target.edges.short()
    weights = torch.zeros(len(lines), dtype=by_target.weights.dtype)
    weights[places] = by_target.weights
    return EdgeGroups(starts=starts.int(), edges=lines, weights=weights)


def grouped(groups: Tensor, count: int, edges: Tensor, weights: Tensor) -> EdgeGroups:
    """Sort edges into `count` groups, given each edge's group. Within a group they keep their order."""
    ends = groups.bincount(minlength=count).cumsum(0)
    starts = torch.cat([groups.new_zeros(1), ends]).int()
    is_unsorted = (groups[1:] < groups[:-1]).any()
    if is_unsorted:
        order = groups.argsort(stable=True)
        edges = edges[order]
        weights = weights[order]
    return EdgeGroups(starts=starts, edges=edges.int().contiguous(), weights=weights.contiguous())


def by_index_add(weights: Tensor, targets: Tensor, sources: Tensor, x: Tensor, gain: Tensor) -> Tensor:
    """Compute the product in the simplest way, as a reference: one term for each edge, with autograd's gradients."""
    return torch.zeros_like(x).index_add(1, targets, (x * gain)[:, sources] * weights)
