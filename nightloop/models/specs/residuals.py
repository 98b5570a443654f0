"""The ways in which a layer_loop's sublayers are joined."""

from math import ceil
from typing import ClassVar

from nightloop.models.fields import Choice, Fields, Integer, Values


class Residual:
    """The standard residual, in which each sublayer adds to one stream. It is the base of the others' specs.

    The methods give what the residual itself costs. They take the root's values with its own, and the number of
    sublayers that run.
    """

    module: ClassVar[str] = "loops.Chain"
    reads: ClassVar[tuple[str, ...]] = ()
    fields: ClassVar[Fields] = {}
    pairs_a_with_m: ClassVar[bool] = False
    """Whether it treats a layer's A and M differently, and so needs both."""
    one_stream: ClassVar[bool] = True
    """Whether it has a single stream. Only then can a loop take injections, or be cut in two without change."""

    def parameters(self, v: Values, count: int) -> int:
        return 0

    def norms(self, count: int) -> int:
        """Count the normalisation layers of its own."""
        return 0

    def flops(self, v: Values, count: int) -> int:
        return 0

    def activations(self, v: Values, count: int) -> int:
        return 0


class Parallel(Residual):
    """A layer's A and M read the same input."""

    module = "residuals.Parallel"
    pairs_a_with_m = True


class EmbedMix(Residual):
    """Each layer starts from a learned mix of the stream and the loop's input."""

    module = "residuals.EmbedMix"
    pairs_a_with_m = True
    one_stream = False

    def parameters(self, v: Values, count: int) -> int:
        return count  # two for each layer

    def activations(self, v: Values, count: int) -> int:
        return count * v["d_model"] // 2


class DualStream(Residual):
    """Two streams: A reads the first, M the second, and each writes to both."""

    module = "residuals.DualStream"
    pairs_a_with_m = True
    one_stream = False

    def parameters(self, v: Values, count: int) -> int:
        return 3 * count

    def activations(self, v: Values, count: int) -> int:
        return 3 * count * v["d_model"]


class Mhc(Residual):
    """Manifold-constrained hyper-connections: several streams, mixed per token by a doubly stochastic matrix."""

    module = "residuals.HyperConnections"
    reads = ("d_model",)
    one_stream = False
    fields: ClassVar[Fields] = {
        "streams": Integer("the number of streams", default=4, low=2, high=32, domain=(2, 4)),
        "sinkhorn_iters": Integer("the rounds of Sinkhorn's normalisation", default=20, high=200, domain=(5, 10, 20)),
    }

    def parameters(self, v: Values, count: int) -> int:
        n = v["streams"]
        logits = count * (2 * n + n * n) + n  # each sublayer reads, writes and remixes, and the exit reads
        scales = 3 * count + 1
        return logits * (n * v["d_model"] + 1) + scales

    def norms(self, count: int) -> int:
        return count + 1  # before each sublayer, and at the exit

    def flops(self, v: Values, count: int) -> int:
        n = v["streams"]
        mixing = 2 * v["d_model"] * (n * n + 2 * n)
        sinkhorn = 4 * n * n * v["sinkhorn_iters"]
        return 2 * self.parameters(v, count) + count * (mixing + sinkhorn)

    def activations(self, v: Values, count: int) -> int:
        return count * v["streams"] * (3 * v["d_model"] + 2 * v["streams"] * v["sinkhorn_iters"])


class AttnRes(Residual):
    """Attention over depth: each sublayer reads a softmax mix of the outputs before it."""

    module = "residuals.AttentionResiduals"
    reads = ("d_model",)
    one_stream = False
    fields: ClassVar[Fields] = {
        "block_size": Integer("sublayers summed into one source; 1 is Full", default=1, high=512, domain=(1, 2, 4))
    }

    def parameters(self, v: Values, count: int) -> int:
        return 2 * count * v["d_model"]

    def norms(self, count: int) -> int:
        return count + 1  # on the loop's input, and on each output

    def flops(self, v: Values, count: int) -> int:
        sources = sum(1 + ceil(done / v["block_size"]) for done in range(1, count + 1))  # over all the mixes
        return 4 * v["d_model"] * sources

    def activations(self, v: Values, count: int) -> int:
        return count * (3 * v["d_model"] + count)


RESIDUALS: dict[str, Residual] = {
    "standard": Residual(),
    "parallel": Parallel(),
    "dual_stream": DualStream(),
    "mhc": Mhc(),
    "attnres": AttnRes(),
    "embed_mix": EmbedMix(),
}
RESIDUAL_TYPE = Choice("how sublayers are joined", domain=tuple(RESIDUALS))
