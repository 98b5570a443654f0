"""The alternatives to one residual stream."""

import torch
from torch import Tensor, nn

from nightloop.models.modules.loops import Loop, Run, Sublayer
from nightloop.models.modules.parts import linear, unit_rms, without_autocast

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
        flat = streams.flatten(2)
        mean_square = flat.norm(dim=-1, keepdim=True).square() / flat.shape[-1]
        with without_autocast(streams):  # the RMS norm is a scalar per token, so it can wait until after the map
            raw = (self.map(flat) * (mean_square + 1e-5).rsqrt()).split(self.parts, dim=-1)
        return [
            scale * part + bias for scale, part, bias in zip(self.scale, raw, self.bias.split(self.parts), strict=True)
        ]


def sinkhorn(logits: Tensor, rounds: int) -> Tensor:
    """Matrices [..., n, n] whose columns sum to 1, and whose rows nearly do."""
    matrix = logits.movedim((-2, -1), (0, 1)).contiguous()  # tokens last, so that sums run over long vectors
    matrix = matrix.softmax(1) + MIX_FLOOR
    for axis in [0, *[1, 0] * (rounds - 1)]:
        matrix = matrix / (matrix.sum(axis, keepdim=True) + MIX_FLOOR)
    return matrix.movedim((0, 1), (-2, -1))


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
            read, write, remix = mixer(streams)
            y = run(index, self._blend(streams, read))
            remix = sinkhorn(remix.unflatten(-1, (self.streams, -1)), self.rounds)
            with without_autocast(x):
                streams = torch.addcmul(remix.mT.contiguous() @ streams, 2 * write.sigmoid()[..., None], y[:, :, None])
        return self._blend(streams, *self.exit(streams))

    def _blend(self, streams: Tensor, logits: Tensor) -> Tensor:
        return ((logits.sigmoid() + MIX_FLOOR)[..., None] * streams).sum(2)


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
