"""The sweep beside two prebuilt torch CSR products, and the memory that a fly's size takes. Some 5 minutes."""

import argparse
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import pyarrow as pa
import pyarrow.feather
import torch

from benchmarks.timing import interleaved
from nightloop.config.recipe import Recipe
from nightloop.connectome.about import read_about
from nightloop.connectome.graph import Graph, write_graph
from nightloop.connectome.synthetic import synthetic
from nightloop.models.compiler import build
from nightloop.models.modules.graph import Wiring
from nightloop.models.modules.synapses import Synapses
from nightloop.models.parse import parse
from nightloop.training.device import Hardware
from nightloop.training.learner import LocalLearner
from nightloop.training.optimizer import make_optimizers

NEURONS, EDGES, BATCH, FIRING = 164_587, 25_600_000, 32, 0.15
HEADER = "| Graph | Sweep | Ours, ms | Torch CSR, ms | Ratio |\n|---|---|--:|--:|--:|"


Work = Callable[[], Any]


def race(
    name: str, path: Path, rounds: int, device: str = "cpu", timed: Callable[[Work], Work] = lambda work: work
) -> None:
    """Kernel against kernel, without autograd. Torch has int32 indices, and each has the batch as it wants it."""
    wiring = Wiring(path)
    neurons = len(wiring.sign)
    weights, targets, sources = (edges.to(device) for edges in wiring.synapses(shuffled=False))
    ours = Synapses(weights, targets, sources, neurons)
    there, back = (_csr(weights, *ends, neurons) for ends in ((targets, sources), (sources, targets)))
    gain = torch.rand(neurons, device=device) + 0.5

    def laid_out(x: torch.Tensor) -> torch.Tensor:
        """As our kernel leaves it for the next sweep: on a GPU, neuron by neuron."""
        return x if device == "cpu" else x.T.contiguous().to(device).T

    gradient = laid_out(torch.randn(BATCH, neurons))

    def contestants(x: torch.Tensor, spikes: bool) -> list[Callable[[], Any]]:
        tall_x, tall_gradient, tall_gain = (one.T.contiguous() for one in (x, gradient, gain[None]))

        def our_both() -> object:
            y, at_sources = ours.to_targets(x, gain, spikes), ours.to_sources(gradient, None, False)
            return y, (at_sources * x).sum(0), at_sources.mul_(gain)

        def their_both() -> object:
            y, at_sources = there @ (tall_x * tall_gain), back @ tall_gradient
            return y, (at_sources * tall_x).sum(1), at_sources.mul_(tall_gain)

        for own, theirs in zip(our_both(), their_both(), strict=True):
            torch.testing.assert_close(own, theirs.t(), atol=1e-3, rtol=1e-3)
        return [lambda: ours.to_targets(x, gain, spikes), lambda: there @ (tall_x * tall_gain), our_both, their_both]

    for kind, x in {
        "spiking": (torch.rand(BATCH, neurons) < FIRING).float(),
        "rate": torch.rand(BATCH, neurons),
    }.items():
        times = interleaved(list(map(timed, contestants(laid_out(x), kind == "spiking"))), rounds)
        print_row(name, f"{kind}, forward", *times[:2])
        print_row(name, f"{kind}, forward and backward", *times[2:])


def print_row(name: str, what: str, own: list[float], theirs: list[float]) -> None:
    ratio = median(b / a for a, b in zip(own, theirs, strict=True))
    print(f"| {name} | {what} | {1000 * median(own):.3g} | {1000 * median(theirs):.3g} | {ratio:.2f} |", flush=True)


def _csr(weights: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor, neurons: int) -> torch.Tensor:
    order, starts = (
        rows.argsort(stable=True),
        torch.nn.functional.pad(rows.bincount(minlength=neurons).cumsum(0), (1, 0)),
    )
    with warnings.catch_warnings(action="ignore"):
        return torch.sparse_csr_tensor(starts.int(), columns[order], weights[order], (neurons, neurons))


def training_step(path: Path, hardware: Hardware, count: int = 1, context: int = 32) -> Callable[[], object]:
    """Of the pure model, spiking, at rank 64."""
    operations = [{"connectome": {"rank": 64, "firing": 2}}, {"lm_head": {"tie_embedding": False, "norm": "none"}}]
    model = build(parse({"forward": operations}, wiring=read_about(path).sizes), path).to(hardware.device)
    learner = LocalLearner(model, make_optimizers(model, Recipe(), hardware.precision, 1024), hardware, 1024)

    def steps() -> float:
        for windows in torch.randint(1024, (count, BATCH, context + 1)):
            learner.step(windows, context, 1.0)
        return learner.mean_loss()

    return steps


def as_published(graph: Graph, path: Path) -> None:
    """In MaleCNS's columns, and in no order."""
    order = torch.randperm(len(graph.pre)).numpy()
    ids = [graph.ids[ends[order]] * 9973 + 10_000 for ends in (graph.pre, graph.post)]
    table = {"body_pre": ids[0], "body_post": ids[1], "weight": graph.counts[order].astype("int64")}
    pyarrow.feather.write_feather(pa.table(table), path)


def peak(what: str, *arguments: object) -> None:
    """Run by a fresh, small parent, since a child starts with its parent's peak."""
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(f'{resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9:.1f} GB', end='')"
    )
    began = time.monotonic()
    said = subprocess.check_output([sys.executable, "-c", script, sys.executable, *map(str, arguments)], text=True)
    print(f"{what}: {time.monotonic() - began:.0f} s, at most {said.splitlines()[-1]}. {said.splitlines()[0][:100]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--larva", type=Path, help="Its graph file. Default: a generated one of that size.")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--no-memory", action="store_true")
    parser.add_argument("--step", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    hardware = Hardware.take(options.threads)
    if options.step:
        [[seconds]] = interleaved([training_step(options.step, hardware)], rounds=1)
        return print(f"A step takes {seconds:.1f} s.")
    print(f"{hardware.describe()}\n\n{HEADER}")
    with tempfile.TemporaryDirectory() as folder:
        small, large, edges = (Path(folder, name) for name in ("small.graph", "large.graph", "edges.feather"))
        write_graph(synthetic(), small)
        write_graph(graph := synthetic(NEURONS, EDGES), large)
        name, small = ("larva", options.larva) if options.larva else ("larva-sized", small)
        race(name, small, rounds=500)
        race("MaleCNS-sized", large, rounds=15)
        if not options.no_memory:
            as_published(graph, edges)
            peak("Building it", "-m", "nightloop", "connectome", "build", edges, "--out", Path(folder, "built.graph"))
            peak("Training", "-m", "benchmarks.sweep", "--threads", options.threads, "--step", large)
    return None


if __name__ == "__main__":
    main()
