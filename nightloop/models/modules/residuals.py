"""The loops that join their sublayers by something other than one plain residual stream."""

import torch
from torch import Tensor, nn

from nightloop.kernels.native import tuned
from nightloop.models.modules.loops import Chain, Loop, RunSublayer, Sublayer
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


class StreamLogits(nn.Module):
    """Reads from the streams [B, T, n, d] the logits for mixing them. They come in parts, each with its own scale."""

    def __init__(self, width: int, parts: list[int]) -> None:
        super().__init__()
        self.parts = parts
        self.map = small_linear(width, sum(parts))
        self.scale = nn.Parameter(torch.full((len(parts),), 0.01))
        self.bias = nn.Parameter(torch.zeros(sum(parts)))

    def forward(self, streams: Tensor) -> list[Tensor]:
        with without_autocast(streams):
            raw = self.map(unit_rms(streams.flatten(2))).split(self.parts, dim=-1)
        biases = self.bias.split(self.parts)
        return [scale * part + bias for scale, part, bias in zip(self.scale, raw, biases, strict=True)]


@tuned("streams")
def balance(matrix: Tensor, rounds: int, floor: float) -> Tensor:
    """Divide the columns of matrices [n, n, ...] by their sums. Each further round divides rows, and then columns."""
    matrix = matrix / (matrix.sum(0, keepdim=True) + floor)
    for _ in range(rounds - 1):
        matrix = matrix / (matrix.sum(1, keepdim=True) + floor)
        matrix = matrix / (matrix.sum(0, keepdim=True) + floor)
    return matrix


def sinkhorn(logits: Tensor, rounds: int) -> Tensor:
    """Turn logits [..., n, n] into matrices whose columns sum to 1, and whose rows nearly do."""
    matrix = logits.movedim((-2, -1), (0, 1)).contiguous()  # tokens last, so that sums run over long vectors
    matrix = balance(matrix.softmax(1) + MIX_FLOOR, rounds, MIX_FLOOR)
    return matrix.movedim((0, 1), (-2, -1))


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

    def join(self, x: Tensor, run: RunSublayer) -> Tensor:
        streams = x[:, :, None].expand(-1, -1, self.streams, -1).contiguous()  # [B, T, n, d]
        for index, mixer in enumerate(self.mixers):
            read, write, matrix = mixer(streams)
            y = run(index, blend(streams, read.sigmoid() + MIX_FLOOR))
            matrix = sinkhorn(matrix.unflatten(-1, (self.streams, -1)), self.sinkhorn_iters)  # [B, T, n, n]
            streams = remix(streams, matrix, 2 * write.sigmoid(), y)
        [read] = self.exit(streams)
        return blend(streams, read.sigmoid() + MIX_FLOOR)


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

    def join(self, x: Tensor, run: RunSublayer) -> Tensor:
        sources = [x]
        keys = [unit_rms(x)]
        for index, query in enumerate(self.queries * self.gains):
            y = run(index, x).to(x.dtype)
            if index % self.block_size:  # its block has begun already, so it adds to that block's sum
                y = y + sources.pop()
                keys.pop()
            sources.append(y)
            keys.append(unit_rms(y))
            with without_autocast(x):
                weights = torch.stack([key @ query for key in keys]).softmax(0)[..., None]  # [sources, B, T, 1]
            first, *later = (weight * source for weight, source in zip(weights, sources, strict=True))
            x = sum(later, first)
        return x
