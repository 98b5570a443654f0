"""Whole training steps of the fly's models, on one thread and a clock of CPU time."""

import argparse
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from unittest.mock import patch

from benchmarks.speed.flops import useful_flops
from benchmarks.speed.training import READ, SCORED, ours
from benchmarks.sweep import EDGES, NEURONS, training_step
from benchmarks.timing import interleaved, print_table, ratio
from nightloop.config.recipe import Recipe
from nightloop.connectome.graph import write_graph
from nightloop.connectome.synthetic import synthetic
from nightloop.models.anchors import ANCHORS
from nightloop.models.files import load
from nightloop.training.device import Hardware

MODELS = ("fly-pure", "fly-spiking", "fly-hybrid")
ROUNDS = 21
LARGE_ROUNDS = 1
CONTEXT = 32
LARGE_CONTEXT = 16
"""At 32, the two sides would need over 12 GB."""


def against_llama(hardware: Hardware, graph: Path) -> Iterator[list[str]]:
    batch = Recipe().batch
    names = ("llama", *MODELS)
    steps = [ours(name, hardware, batch, graph=graph) for name in names]
    seconds = dict(zip(names, interleaved(steps, ROUNDS, clock=time.process_time), strict=True))
    work = {name: useful_flops(load(ANCHORS[name].path), READ, SCORED) * batch * READ for name in names}
    for name in names:
        step = median(seconds[name])
        share = work[name] / work["llama"] * ratio(seconds["llama"], seconds[name])
        yield [f"`{name}`", f"{batch * READ / step:,.0f}", f"{work[name] / step / 1e9:.1f}", f"{share:.2f}"]


def against_csr(name: str, hardware: Hardware, graph: Path, rounds: int, context: int) -> list[str]:
    """The other side is the same model in plain torch, with prebuilt CSR products, and the same optimiser."""
    with patch.dict(os.environ, NIGHTLOOP_KERNELS="off"):
        plain = training_step(graph, hardware, context=context)
    tuned = training_step(graph, hardware, context=context)
    own, theirs = interleaved([tuned, plain], rounds, clock=time.process_time)
    return [
        name,
        str(context),
        f"{1000 * median(own):,.0f}",
        f"{1000 * median(theirs):,.0f}",
        f"{ratio(theirs, own):.2f}",
    ]


def main(larva: Path | None = None, large: bool = True) -> None:
    hardware = Hardware.take(threads=1)
    with tempfile.TemporaryDirectory() as folder:
        small = larva or Path(folder, "small.graph")
        if not larva:
            write_graph(synthetic(), small)
        headers = ["Anchor", "Tokens/s", "Useful GFLOP/s", "Of `llama`'s"]
        print_table(f"Useful work, on {hardware.describe()}.", headers, against_llama(hardware, small))

        rows = [against_csr("Larva" if larva else "Larva-sized", hardware, small, ROUNDS, CONTEXT)]
        if large:
            graph = Path(folder, "large.graph")
            write_graph(synthetic(NEURONS, EDGES), graph)
            rows.append(against_csr("MaleCNS-sized", hardware, graph, LARGE_ROUNDS, LARGE_CONTEXT))
        headers = ["Graph", "Context", "Ours, ms", "Torch CSR, ms", "Times faster"]
        print_table("A step of the pure model.", headers, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--larva", type=Path, help="Its graph file. Default: a generated one of that size.")
    parser.add_argument("--no-large", dest="large", action="store_false")
    main(**vars(parser.parse_args()))
