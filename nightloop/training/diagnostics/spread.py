"""The spread test: how far a drive at the sensory cells gets in an untrained brain, on real and on shuffled wiring."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from nightloop.errors import InputError
from nightloop.models.modules.brain import Brain
from nightloop.models.modules.graph import Wiring
from nightloop.stats import interval

DRIVES = 32
"""So many random drives are tried, each held steady. A cell is reached once any of them has made it fire."""
WIDTH = 64


@dataclass(frozen=True, kw_only=True)
class Reach:
    """How many cells of one kind were reached, as means over the seeds."""

    real: float
    shuffled: float
    interval: tuple[float, float] | None
    """The 95% interval of real less shuffled."""


@dataclass(frozen=True, kw_only=True)
class Spread:
    """What has been reached once activity has crossed so many edges in a row."""

    hops: int
    cells: Reach
    """Among all cells but the driven ones."""
    outputs: Reach


def spread_test(graph: Path, hops: int, seeds: int, tell: Callable[[str], object]) -> list[Spread]:
    """Run a fresh spiking brain on both wirings. For one seed, they have the same weights and the same drives."""
    wiring = Wiring(graph)
    if not wiring.inputs.any() or wiring.inputs.all():
        marked = f"{int(wiring.inputs.sum()):,} of its {len(wiring.inputs):,} cells"
        raise InputError(
            f"The spread test drives the sensory cells and watches the rest, and this graph marks {marked} as sensory. "
            "Build it with its neurons' classes: `nightloop connectome build --neurons`."
        )
    counts: dict[str, list[Tensor]] = {"real": [], "shuffled": []}
    for seed in range(seeds):
        tell(f"Seed {seed + 1} of {seeds}")
        for edges, by_seed in counts.items():
            by_seed.append(_cells_reached(wiring, edges, hops, seed))
    real, shuffled = (torch.stack(by_seed, dim=-1) for by_seed in counts.values())  # [hops, 2, seeds]

    rows = []
    for hop in range(hops):
        cells, outputs = map(_reach, real[hop], shuffled[hop])
        rows.append(Spread(hops=hop + 1, cells=cells, outputs=outputs))
    return rows


@torch.no_grad()
def _cells_reached(wiring: Wiring, edges: str, hops: int, seed: int) -> Tensor:
    """Count the undriven cells that have fired after each hop, and the output cells among them: [hops, 2]."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        inputs = torch.randn(DRIVES, 1, WIDTH)
        brain = Brain(
            d_model=WIDTH,
            graph=wiring,
            rank=WIDTH,
            neuron="spiking",
            view="spike",
            sweeps=1,
            wiring=edges,
            input_ports="real",
            output_ports="all",
        )
    _, state = brain.run(inputs, None)  # the driven cells fire
    reached = torch.zeros_like(wiring.inputs)
    counts = []
    for _ in range(hops):
        trace, state = brain.run(inputs, state)
        reached |= brain.cells(trace.level[:, 0]).bool().any(0) & ~wiring.inputs
        counts.append([int(reached.sum()), int((reached & wiring.outputs).sum())])
    return torch.tensor(counts)


def _reach(real: Tensor, shuffled: Tensor) -> Reach:
    differences = (real - shuffled).tolist()
    return Reach(real=fmean(real.tolist()), shuffled=fmean(shuffled.tolist()), interval=interval(differences))
