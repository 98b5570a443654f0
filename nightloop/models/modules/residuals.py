"""The loops that join their sublayers by something other than one plain residual stream."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nightloop.kernels.native import tuned
from nightloop.models.modules.loops import Chain, Loop, RunSublayer, Sublayer, last_mixer
from nightloop.models.modules.mixing import weighted_sum
from nightloop.models.modules.parts import blend, small_linear, unit_rms, without_autocast

MIX_FLOOR = 1e-6
"""Added to the weights that mix streams, and to their sums, so that none is ever 0."""


class Parallel(Loop):
    """A loop in which a sublayer marked `beside_previous` reads the same input as the one before it."""

    def __init__(self, *, sublayers: list[Sublayer], beside_previous: list[bool]) -> None:
        super().__init__(sublayers)
        self.beside_previous = beside_previous

    def join(self, x: Tensor, run: RunSublayer) -> Tensor:
        source = x
        for index, beside in enumerate(self.beside_previous):
            if not beside:
                source = x
            x = run(index, source, x)
        return x


class EmbedMix(Chain):
    """A loop in which each layer starts from a learned mix of the stream and the loop's input, as in nanochat."""

    def __init__(self, *, sublayers: list[Sublayer]) -> None:
        super().__init__(sublayers=sublayers)
        layers = len(sublayers) // 2
        self.keep = nn.Parameter(torch.ones(layers))
        self.recover = nn.Parameter(torch.full((layers,), 0.1))

    def join(self, x: Tensor, run: RunSublayer) -> Tensor:
        first = x
        for layer, (keep, recover) in enumerate(zip(self.keep, self.recover, strict=True)):
            x = weighted_sum(x, keep, first, recover)
            x = run(2 * layer, x, x)
            x = run(2 * layer + 1, x, x)
        return x


class DualStream(Loop):
    """A loop with two streams, which its sublayers read in turn. Each scales both, and adds its output to both."""

    def __init__(self, *, sublayers: list[Sublayer]) -> None:
        super().__init__(sublayers)
        self.keep = nn.Parameter(torch.full((len(sublayers),), 1.1**0.5))
        self.write = nn.Parameter(torch.ones(len(sublayers), 2))

    def join(self, x: Tensor, run: RunSublayer) -> Tensor:
        streams = [x, x]
        for index, (keep, writes) in enumerate(zip(self.keep, self.write, strict=True)):
            y = run(index, streams[index % 2])
            streams = [keep * stream + write * y for stream, write in zip(streams, writes, strict=True)]
        return (streams[0] + streams[1]) / 2


def last_positions(tensors: list[Tensor], like: Tensor) -> list[Tensor]:
    """Cut tensors [B, T, ...] to the length of a sublayer's output, which may have only the wanted positions."""
    length = like.shape[1]
    return [tensor if tensor.shape[1] == length else tensor[:, -length:].contiguous() for tensor in tensors]


@tuned("projections")
def normed_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Scale each vector of x to a root mean square of 1, and send it through a linear map in full precision."""
    with without_autocast(x):
        return F.linear(unit_rms(x), weight)


class StreamLogits(nn.Module):
    """Reads from the streams [B, T, n, d] the raw logits for mixing them, and holds their bias and scales.

    The logits come in parts, each with its own scale.
    """

    def __init__(self, width: int, parts: list[int]) -> None:
        super().__init__()
        self.map = small_linear(width, sum(parts))
        self.scale = nn.Parameter(torch.full((len(parts),), 0.01))
        self.bias = nn.Parameter(torch.zeros(sum(parts)))

    def forward(self, streams: Tensor) -> Tensor:
        return normed_linear(streams.flatten(2), self.map.weight)


def sinkhorn(logits: Tensor, rounds: int, floor: float) -> Tensor:
    """Turn logits [..., n, n] into matrices whose columns sum to 1, and whose rows nearly do.

    The first round divides the columns by their sums. Each further one divides the rows, and then the columns.
    """
    matrix = logits.movedim((-2, -1), (0, 1)).contiguous()  # tokens last, so that sums run over long vectors
    matrix = matrix.softmax(1) + floor
    matrix = matrix / (matrix.sum(0, keepdim=True) + floor)
    for _ in range(rounds - 1):
        matrix = matrix / (matrix.sum(1, keepdim=True) + floor)
        matrix = matrix / (matrix.sum(0, keepdim=True) + floor)
    return matrix.movedim((0, 1), (-2, -1))


@tuned("mixers")
def mixing_weights(
    raw: Tensor, scale: Tensor, bias: Tensor, streams: int, rounds: int, floor: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Turn raw logits into each token's weights to read n streams [n], to write them [n] and to remix them [n, n]."""
    sizes = [streams, streams, streams * streams]
    parts = zip(scale, raw.split(sizes, dim=-1), bias.split(sizes), strict=True)
    read, write, matrix = (own_scale * part + own_bias for own_scale, part, own_bias in parts)
    return read.sigmoid() + floor, 2 * write.sigmoid(), sinkhorn(matrix.unflatten(-1, (streams, -1)), rounds, floor)


@tuned("streams")
def remix(streams: Tensor, matrix: Tensor, write: Tensor, fresh: Tensor) -> Tensor:
    """Mix streams [..., n, d]: stream j becomes the sum of matrix[i, j] times stream i, plus write[j] times `fresh`."""
    with without_autocast(streams):
        mixed = matrix.mT.contiguous() @ streams
        return torch.addcmul(mixed, write[..., None], fresh[..., None, :])


class HyperConnections(Loop):
    """Manifold-constrained hyper-connections (mHC), a loop with n streams.

    Each sublayer reads a blend of the streams, which are then remixed and given its output.
    """

    def __init__(self, *, sublayers: list[Sublayer], d_model: int, streams: int, sinkhorn_iters: int) -> None:
        super().__init__(sublayers)
        self.streams = streams
        self.sinkhorn_iters = sinkhorn_iters
        parts = [streams, streams, streams * streams]  # to read, to write and to remix
        self.mixers = nn.ModuleList(StreamLogits(streams * d_model, parts) for _ in sublayers)
        self.exit = StreamLogits(streams * d_model, [streams])
        self.last_mixer = last_mixer(sublayers)

    def join(self, x: Tensor, run: RunSublayer) -> Tensor:
        streams = x[:, :, None].expand(-1, -1, self.streams, -1).contiguous()  # [B, T, n, d]
        for index, mixer in enumerate(self.mixers):
            assert isinstance(mixer, StreamLogits)
            logits = (mixer(streams), mixer.scale, mixer.bias)
            read, write, matrix = mixing_weights(*logits, self.streams, self.sinkhorn_iters, MIX_FLOOR)
            y = run(index, blend(streams, read))
            streams, write, matrix = last_positions([streams, write, matrix], like=y)
            streams = remix(streams, matrix, write, y)
        read = self.exit.scale * self.exit(streams) + self.exit.bias
        return blend(streams, read.sigmoid() + MIX_FLOOR)


@tuned("streams")
def attend_over_depth(query: Tensor, sources: list[Tensor], keys: list[Tensor]) -> Tensor:
    """Mix each token's sources [..., d], by the softmax of the dot products of their keys with the query [d].

    Many queries read each key, so the caller keeps the list of `keys`, and this appends those that are missing.
    """
    keys.extend([unit_rms(source) for source in sources[len(keys) :]])
    with without_autocast(query):
        weights = torch.stack([key @ query for key in keys]).softmax(0)[..., None]  # [sources, B, T, 1]
    first, *later = (weight * source for weight, source in zip(weights, sources, strict=True))
    return sum(later, first)


class AttentionResiduals(Loop):
    """A loop in which each sublayer reads a softmax mix over depth.

    The sources of the mix are the loop's input, and the summed outputs of each block of `block_size` sublayers.
    """

    def __init__(self, *, sublayers: list[Sublayer], d_model: int, block_size: int) -> None:
        super().__init__(sublayers)
        self.block_size = block_size
        # One for the mix after each sublayer. The first sublayer has a single source, and needs none.
        self.queries = nn.Parameter(torch.zeros(len(sublayers), d_model))
        self.gains = nn.Parameter(torch.ones(len(sublayers), d_model))
        self.last_mixer = last_mixer(sublayers)

    def join(self, x: Tensor, run: RunSublayer) -> Tensor:
        sources = [x]
        keys: list[Tensor] = []
        for index, query in enumerate(self.queries * self.gains):
            y = run(index, x).to(x.dtype)
            sources = last_positions(sources, like=y)
            keys = last_positions(keys, like=y)
            if index % self.block_size:  # its block has begun already, so it adds to that block's sum
                y = y + sources.pop()
                del keys[len(sources) :]
            sources.append(y)
            x = attend_over_depth(query, sources, keys)
        return x
