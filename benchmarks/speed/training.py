"""Whole training steps under the Q protocol: beside transformers, beside `llama`, and beside the machine's limit.

python -m benchmarks.speed.training [--fp32] [ANCHOR ...]    # the named anchors beside their twins, or else everything
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import torch

from benchmarks.speed.flops import useful_flops
from benchmarks.timing import interleaved, print_table, ratio
from benchmarks.twins import TWINS, Peer
from nightloop.config.recipe import Recipe
from nightloop.connectome.graph import write_graph
from nightloop.connectome.synthetic import synthetic
from nightloop.models.anchors import ANCHORS
from nightloop.models.compiler import build
from nightloop.models.files import load
from nightloop.training.device import Hardware
from nightloop.training.learner import LocalLearner
from nightloop.training.optimizer import make_optimizers

VOCABULARY, READ, SCORED = 1024, 511, 256
ROUNDS, MOST_SECONDS = 21, 8
CHOOSING_ROUNDS = 8
"""Eager attention takes some steps to reach its speed, while the heap grows to hold its weights."""
Steps = Callable[[], object]


def steps_of(learner: LocalLearner, batch: int, count: int) -> Steps:
    windows = torch.randint(VOCABULARY, (count, batch, READ + 1))

    def steps() -> float:
        for one_batch in windows:
            learner.step(one_batch, SCORED, 0.1)
        return learner.mean_loss()

    return steps


def ours(name: str, hardware: Hardware, batch: int, count: int = 1, graph: Path | None = None) -> Steps:
    model = build(load(ANCHORS[name].path), graph).to(hardware.device)
    optimizers = make_optimizers(model, Recipe(batch=batch), hardware.precision, VOCABULARY)
    return steps_of(LocalLearner(model, optimizers, hardware, VOCABULARY), batch, count)


def peer_learner(name: str, hardware: Hardware, rate: float = 1e-3, **changes: object) -> LocalLearner:
    model = Peer(name, **changes).to(hardware.device)
    learner = LocalLearner(model, [torch.optim.AdamW(model.parameters(), rate, fused=True)], hardware, VOCABULARY)
    learner.graphed = None  # its users have no CUDA graphs
    return learner


def best_peer(name: str, hardware: Hardware, batch: int, count: int = 1) -> Steps:
    """With the quickest of its attentions, and of this machine's native precisions."""
    attentions = [{}] if name == "mamba" else [{}, {"attn_implementation": "eager"}]
    peers = [
        peer_learner(name, replace(hardware, precision=precision), **attention)
        for precision in {torch.float32, hardware.precision}
        for attention in attentions
    ]
    single_steps = [with_every_attention(steps_of(peer, batch, 1)) for peer in peers]
    seconds = list(map(min, interleaved(single_steps, CHOOSING_ROUNDS, MOST_SECONDS)))
    best = peers[seconds.index(min(seconds))]
    return with_every_attention(steps_of(best, batch, count))


def with_every_attention(steps: Steps) -> Steps:
    """Our trials turn cuDNN's off, and a peer's users would not."""

    def run() -> object:
        was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(True)
        try:
            return steps()
        finally:
            torch.backends.cuda.enable_cudnn_sdp(was_enabled)

    return run


def against_twins(
    names: Sequence[str], hardware: Hardware, batch: int, count: int, most_seconds: float
) -> Iterator[list[str]]:
    gains = {}
    for name in names:
        contestants = [ours(name, hardware, batch, count), best_peer(name, hardware, batch, count)]
        own, theirs = interleaved(contestants, ROUNDS, most_seconds)
        gains[name] = ratio(theirs, own)
        speeds = [count * batch * READ / median(seconds) for seconds in (own, theirs)]
        yield [f"`{name}`", *(f"{speed:,.0f}" for speed in speeds), f"{gains[name]:.2f}"]
    if gains.keys() == TWINS.keys():
        for apart in (["llama"], ["llama", "mamba"]):  # transformers has no parallel scan for a CPU
            mean = geometric_mean(gain for name, gain in gains.items() if name not in apart)
            yield [f"Geometric mean, without `{'`, `'.join(apart)}`", "", "", f"{mean:.2f}"]


def step_flops(name: str, batch: int) -> float:
    return batch * READ * useful_flops(load(ANCHORS[name].path), READ, SCORED)


def against_llama(hardware: Hardware, batch: int) -> Iterator[list[str]]:
    square = torch.randn(1024, 1024).to(hardware.precision)
    product_flops = 2 * len(square) ** 3
    llama = ours("llama", hardware, batch)
    with tempfile.TemporaryDirectory() as folder:
        graph = Path(folder, "larva-sized.graph")
        write_graph(synthetic(), graph)
        for name in ANCHORS:
            contestants = [ours(name, hardware, batch, graph=graph), llama, partial(torch.mm, square, square)]
            own, llamas, products = interleaved(contestants, ROUNDS, MOST_SECONDS / 2)
            flops = step_flops(name, batch)
            yield [
                f"`{name}`",
                f"{batch * READ / median(own):,.0f}",
                f"{flops / median(own) / 1e9:.0f}",
                f"{flops / step_flops('llama', batch) * ratio(llamas, own):.2f}",
                f"{flops / product_flops * ratio(products, own):.0%}",
            ]


def print_twins(
    hardware: Hardware,
    batch: int,
    count: int = 1,
    most_seconds: float = MOST_SECONDS,
    names: Sequence[str] = tuple(TWINS),
) -> None:
    title = f"Training tokens/s at batch {batch}: ours with Muon, transformers with fused AdamW."
    rows = against_twins(names, hardware, batch, count, most_seconds)
    print_table(title, ["Anchor", "Ours", "transformers", "Times faster"], rows)


def main(names: Sequence[str] = (), fp32: bool = False) -> None:
    hardware = Hardware.take(threads=1)
    if fp32:
        hardware = replace(hardware, precision=torch.float32)
    batch = Recipe().batch
    print_twins(hardware, batch, names=names or list(TWINS))
    if not names:
        headers = ["Anchor", "Tokens/s", "Useful GFLOP/s", "Of `llama`'s", "Of a large matrix product's"]
        print_table("Useful work.", headers, against_llama(hardware, batch))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="ANCHOR")
    parser.add_argument("--fp32", action="store_true", help="even where the processor has bf16")
    main(**vars(parser.parse_args()))
