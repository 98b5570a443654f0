"""The control for a whole graph, as a graph of its own."""

from dataclasses import replace

import numpy as np
import torch

from nightloop.connectome.graph import Graph, merged
from nightloop.models.modules.graph import swapped_targets


def shuffled(graph: Graph, seed: int) -> Graph:
    """Degrees and signs stay. No mushroom body survives this: its own control is `"wiring": "shuffled"`."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        targets = swapped_targets(torch.tensor(graph.pre), torch.tensor(graph.post)).numpy()
    pre, post, counts = merged(graph.pre, targets, graph.counts, len(graph.ids))
    before, after = (b.astype(np.int64) * len(graph.ids) + a for a, b in ((graph.pre, graph.post), (pre, post)))
    moved = (before[before.searchsorted(after).clip(max=len(before) - 1)] != after).mean()
    return replace(
        graph,
        pre=pre,
        post=post,
        counts=counts,
        role=np.zeros_like(graph.role),
        name=f"{graph.name}-shuffled",
        notes=(*graph.notes, f"Shuffled with seed {seed}: {moved:.1%} of its edges are not in {graph.name}."),
    )
