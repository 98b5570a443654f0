"""The alternatives to one residual stream."""

import torch
from torch import Tensor, nn

from nightloop.kernels.native import tuned
from nightloop.models.modules.loops import Loop, Run, Sublayer
from nightloop.models.modules.parts import blend, linear, unit_rms, without_autocast

MIX_FLOOR = 1e-6


class Parallel(Loop):
    """A sublayer marked `beside_previous` reads the input of the one before it."""

    def __init__(self, *, sublayers: list[Sublayer], beside_previous: list[bool]) -> None:
        super().__init__(sublayers)
        self.beside_previous = beside_previous

    def join(self, x: Tensor, run: Run) -> Tensor:
        source = x
        for index, beside in enumerate(self.beside_previous):
            source = source if beside else x
            x = run(index, source, x)
        return x


class DualStream(Loop):
    """A reads the first stream and M the second. Each then scales both, and adds its output to both."""

    def __init__(self, *, sublayers: list[Sublayer]) -> None:
        super().__init__(sublayers)
        self.keep = nn.Parameter(torch.full((len(sublayers),), 1.1**0.5))
        self.write = nn.Parameter(torch.ones(len(sublayers), 2))

    def join(self, x: Tensor, run: Run) -> Tensor:
        streams = [x, x]
        for index, (keep, writes) in enumerate(zip(self.keep, self.write, strict=True)):
            y = run(index, streams[index % 2])
            streams = [keep * stream + write * y for stream, write in zip(streams, writes, strict=True)]
        return (streams[0] + streams[1]) / 2


class StreamLogits(nn.Module):
    """Logits for mixing the streams [B, T, n, d], read from the streams themselves, in parts of their own scale."""

    def __init__(self, width: int, parts: list[int]) -> None:
        super().__init__()
        self.parts = parts
        self.map = linear(width, sum(parts), gain=0.02 * width**0.5)
        self.scale = nn.Parameter(torch.full((len(parts),), 0.01))
        self.bias = nn.Parameter(torch.zeros(sum(parts)))

    def forward(self, streams: Tensor) -> list[Tensor]:
        with without_autocast(streams):
            raw = self.map(unit_rms(streams.flatten(2))).split(self.parts, dim=-1)
        return [
            scale * part + bias for scale, part, bias in zip(self.scale, raw, self.bias.split(self.parts), strict=True)
        ]


@tuned("streams")
def balance(matrix: Tensor, rounds: int, floor: float) -> Tensor:
    """Divides the columns of matrices [n, n, ...] by their sums, and in each further round the rows first."""
    for axis in [0, *[1, 0] * (rounds - 1)]:
        matrix = matrix / (matrix.sum(axis, keepdim=True) + floor)
    return matrix


def sinkhorn(logits: Tensor, rounds: int) -> Tensor:
    """Matrices [..., n, n] whose columns sum to 1, and whose rows nearly do."""
    matrix = logits.movedim((-2, -1), (0, 1)).contiguous()  # tokens last, so that sums run over long vectors
    return balance(matrix.softmax(1) + MIX_FLOOR, rounds, MIX_FLOOR).movedim((0, 1), (-2, -1))


@tuned("streams")
def remix(streams: Tensor, matrix: Tensor, write: Tensor, fresh: Tensor) -> Tensor:
    """Stream j becomes the sum of matrix[i, j] times stream i, plus write[j] times `fresh`."""
    with without_autocast(streams):
        return torch.addcmul(matrix.mT.contiguous() @ streams, write[..., None], fresh[..., None, :])


class HyperConnections(Loop):
    """mHC: each sublayer reads a blend of the streams, which are then remixed and given its output."""

    def __init__(self, *, sublayers: list[Sublayer], d_model: int, streams: int, sinkhorn_iters: int) -> None:
        super().__init__(sublayers)
        self.streams, self.rounds = streams, sinkhorn_iters
        parts = [streams, streams, streams * streams]
        self.mixers = nn.ModuleList(StreamLogits(streams * d_model, parts) for _ in sublayers)
        self.exit = StreamLogits(streams * d_model, [streams])

    def join(self, x: Tensor, run: Run) -> Tensor:
        streams = x[:, :, None].expand(-1, -1, self.streams, -1).contiguous()
        for index, mixer in enumerate(self.mixers):
            read, write, matrix = mixer(streams)
            y = run(index, blend(streams, read.sigmoid() + MIX_FLOOR))
            matrix = sinkhorn(matrix.unflatten(-1, (self.streams, -1)), self.rounds)
            streams = remix(streams, matrix, 2 * write.sigmoid(), y)
        return blend(streams, self.exit(streams)[0].sigmoid() + MIX_FLOOR)


class AttentionResiduals(Loop):
    """Each sublayer reads a softmax mix over depth: of the loop's input, and of each block's summed outputs."""

    def __init__(self, *, sublayers: list[Sublayer], d_model: int, block_size: int) -> None:
        super().__init__(sublayers)
        self.block_size = block_size
        # One for the mix after each sublayer. The first sublayer has a single source, and needs none.
        self.queries = nn.Parameter(torch.zeros(len(sublayers), d_model))
        self.gains = nn.Parameter(torch.ones(len(sublayers), d_model))

    def join(self, x: Tensor, run: Run) -> Tensor:
        sources, keys = [x], [unit_rms(x)]
        for index, query in enumerate(self.queries * self.gains):
            y = run(index, x).to(x.dtype)
            if index % self.block_size:
                y = y + sources.pop()
                keys.pop()
            sources.append(y)
            keys.append(unit_rms(y))
            with without_autocast(x):
                weights = torch.stack([key @ query for key in keys]).softmax(0)[..., None]
            first, *later = (weight * source for weight, source in zip(weights, sources, strict=True))
            x = sum(later, first)
        return x
