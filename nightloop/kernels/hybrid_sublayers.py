"""A hybrid's sublayers as C wants them: two matrices each, with attention or Kenyon cells between them."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nightloop.kernels.native import WIDEST_VECTOR, dense
from nightloop.kernels.packed import Packed, packed, room_for
from nightloop.kernels.pointwise import rotation_table

ATTENTION, KENYON_CELLS = range(2)
"""The kinds of sublayer, numbered as in hybrid_sublayers.h."""


class Weights(NamedTuple):
    """A sublayer's weights, with all that is fixed or diagonal multiplied in. Autograd takes them apart again."""

    into: Tensor
    out: Tensor
    vectors: Tensor | None


def is_ours(module: nn.Module | None, name: str) -> bool:
    """Tell whether a module is of this class of nightloop's own. A class of an export may have been edited."""
    return type(module).__name__ == name and type(module).__module__.startswith("nightloop.models.modules.")


def fits(sublayer: Any) -> bool:
    """Tell whether hybrid_sublayers.c computes just what this sublayer does."""
    drops = sublayer.dropout and sublayer.training
    if sublayer.post_norm or drops or not is_ours(sublayer.norm, "RmsNorm"):
        return False
    branch = sublayer.branch
    if is_ours(branch, "MushroomBody"):
        return branch.copies == 1 and getattr(branch.cells, "steps", 1) == 1
    if not is_ours(branch, "Attention") or branch.sharing.borrows or branch.sharing.lends:
        return False
    has_extras = branch.window or branch.xsa or branch.gate or branch.value_embedding or branch.q.bias is not None
    has_groups = branch.k.out_features != branch.q.out_features
    has_norms = not isinstance(branch.q_norm, nn.Identity)
    return not (has_extras or has_groups or has_norms or branch.head_dim % WIDEST_VECTOR)


def weights_of(sublayer: Any) -> Weights:
    branch = sublayer.branch
    if is_ours(branch, "Attention"):
        into = torch.cat([branch.q.weight * branch.head_dim**-0.5, branch.k.weight, branch.v.weight])
        return Weights(into=into * sublayer.norm.weight, out=branch.out.weight, vectors=None)

    padding = -len(branch.apl) % WIDEST_VECTOR
    into = branch.to_kenyon.T @ branch.up.weight * sublayer.norm.weight
    out = branch.down.weight @ branch.to_output.T
    leak = branch.cells.leak() if is_ours(branch.cells, "Lif") else out.new_zeros(())
    vectors = torch.stack([branch.norm.weight, F.softplus(branch.raw_apl) * branch.apl, leak.expand_as(branch.apl)])
    return Weights(
        into=F.pad(into, (0, 0, 0, padding)), out=F.pad(out, (0, padding)), vectors=F.pad(vectors, (0, padding))
    )


@dataclass(kw_only=True)
class Arrays:
    """The struct `sublayer` of hybrid_sublayers.h, field by field."""

    kind: int
    length: int
    into: Packed
    out: Packed
    normed: Tensor
    scales: Tensor
    hidden: Tensor
    mixed: Tensor
    d_hidden: Any = None
    d_output: Any = None

    heads: int = 0
    pairs: int = 0
    stride: int = 0
    head_room: int = 0
    cos: Any = None
    sin: Any = None
    head_rooms: Any = None
    log_sums: Any = None
    d_cache: Any = None

    cells: int = 0
    winners: int = 0
    is_spiking: bool = False
    vectors: Any = None
    d_vectors: Any = None
    won: Any = None

    def struct(self) -> list[Any]:
        return [getattr(self, field.name) for field in fields(self)]

    def room(self, chunk: int) -> int:
        """Count the floats of scratch space that a row of the batch needs."""
        inner = self.into.rows
        width = self.into.columns
        return chunk * (inner + self.out.columns + 2 * self.stride + width) + 2 * inner + width

    def state(self) -> list[Tensor] | None:
        """Give the state that the plain module would have left."""
        if self.kind != ATTENTION:
            return None
        _, keys, values = self.hidden.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return [keys, values]

    def prepare_gradients(self, precision: torch.dtype) -> None:
        batch = len(self.hidden)
        self.d_hidden = torch.empty_like(self.hidden, dtype=precision)
        self.d_output = torch.empty_like(self.normed, dtype=precision)
        if self.kind == ATTENTION:
            self.d_cache = self.hidden.new_zeros(batch, self.heads, 2, self.length, self.out.columns // self.heads)
        else:
            self.d_vectors = self.vectors.new_zeros(batch, *self.vectors.shape)

    def gradients(self, precision: torch.dtype) -> Weights:
        return Weights(
            into=summed_products(self.d_hidden, self.normed, precision),
            out=summed_products(self.d_output, self.mixed, precision),
            vectors=None if self.kind == ATTENTION else self.d_vectors.sum(0),
        )


def summed_products(d_outputs: Tensor, inputs: Tensor, precision: torch.dtype) -> Tensor:
    """Give the gradient of a linear map's weight, from all its uses [B, T, ...]."""
    return (d_outputs.to(precision).flatten(0, 1).T @ inputs.to(precision).flatten(0, 1)).float()


def arrays_for(branch: Any, weights: Weights, x: Tensor, precision: torch.dtype) -> Arrays:
    """Make room for all that a sublayer keeps of x [B, T, d]."""
    batch, length, width = x.shape
    inner = len(weights.into)
    mixed_width = weights.out.shape[1]
    arrays = Arrays(
        kind=ATTENTION if weights.vectors is None else KENYON_CELLS,
        length=length,
        into=packed(weights.into, inner, width, precision),
        out=packed(weights.out, width, mixed_width, precision),
        normed=x.new_empty(batch, length, width),
        scales=x.new_empty(batch, length),
        hidden=x.new_empty(batch, length, inner),
        mixed=x.new_empty(batch, length, mixed_width),
    )
    if weights.vectors is None:
        arrays.heads = mixed_width // branch.head_dim
        arrays.pairs = branch.rope_dim // 2
        arrays.cos, arrays.sin = rotation_table(0, 1, length, arrays.pairs, branch.rope_theta)
        # An odd number of vectors, or a column's entries would all compete for one set of the cache.
        arrays.stride = WIDEST_VECTOR * ((length // WIDEST_VECTOR + 1) | 1)
        arrays.head_room = room_for(length, branch.head_dim)
        arrays.head_rooms = x.new_empty(batch, arrays.heads, 3, arrays.head_room)
        arrays.log_sums = x.new_empty(batch, length, arrays.heads)
    else:
        arrays.cells = len(branch.apl)
        arrays.winners = branch.n_winners
        arrays.is_spiking = is_ours(branch.cells, "Lif")
        arrays.vectors = dense(weights.vectors, 3, inner)
        arrays.won = x.new_empty(batch, length, arrays.cells, dtype=torch.bool)
    return arrays
