"""A connectome's fixed wiring, as its graph file holds it, and the degree-preserving control."""

import json
import os
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

ROLES = ("", "PN", "KC", "MBON", "APL")
SWAPS_WORTH_TRYING = 3_000_000


def swapped_targets(pre: Tensor, post: Tensor) -> Tensor:
    """Edges a→b and c→d become a→d and c→b, unless that makes a loop or a repeat. Every degree is kept."""
    pre, post, edges = pre.long(), post.long().clone(), len(pre)
    stride = int(pre.max()) + 1 if edges else 1
    for _ in range(min(100, max(10, SWAPS_WORTH_TRYING // max(edges, 1)))):  # each round offers every edge a swap
        pairs = torch.randperm(edges)[: edges // 2 * 2].view(2, -1)
        offered = post[pairs.flip(0)]
        keys, order = torch.cat([(offered * stride + pre[pairs]).flatten(), post * stride + pre]).sort()
        twins, taken = keys[1:] == keys[:-1], torch.zeros(len(keys), dtype=torch.bool)
        taken[order[1:][twins]] = taken[order[:-1][twins]] = True
        del keys, order
        legal = ~(taken[: pairs.numel()].view_as(pairs) | (offered == pre[pairs])).any(0)
        post[pairs[:, legal]] = offered[:, legal]
    return post.int()


class Wiring:
    """Without a path, the graph file that NIGHTLOOP_WIRING names, or else this file's namesake with .graph."""

    def __init__(self, path: Path | None = None) -> None:
        path = Path(path or os.environ.get("NIGHTLOOP_WIRING") or Path(__file__).with_suffix(".graph"))
        if not path.is_file():
            raise FileNotFoundError(f"There is no graph {path}. Get one with `nightloop connectome get larva`.")
        types = {"I64": torch.int64, "I32": torch.int32, "I8": torch.int8, "F32": torch.float32, "BOOL": torch.bool}
        with path.open("rb") as file:  # it is in the safetensors format
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            content = torch.frombuffer(bytearray(file.read()), dtype=torch.uint8)

        def read(name: str) -> Tensor:
            return content[slice(*header[name]["data_offsets"])].clone().view(types[header[name]["dtype"]])

        self.pre, self.post, self.counts, self.sign = map(read, ("pre", "post", "counts", "sign"))
        self.role, self.inputs, self.outputs = map(read, ("role", "inputs", "outputs"))

    def synapses(self, shuffled: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Weights, targets and sources. A weight is the source's sign times its share of the target's input."""
        post = swapped_targets(self.pre, self.post) if shuffled else self.post
        totals = post.bincount(self.counts.double(), minlength=len(self.sign)).float()
        return self.sign[self.pre] * self.counts / totals[post], post, self.pre

    def between(self, source: str, target: str, shuffled: bool = False) -> Tensor:
        """Synapse counts [sources, targets], between the cells of two roles."""
        sources, targets = (self.role == ROLES.index(role) for role in (source, target))
        inside = sources[self.pre] & targets[self.post]
        pre, post = self.pre[inside], self.post[inside]
        post = swapped_targets(pre, post) if shuffled else post
        counts = torch.zeros(int(sources.sum()), int(targets.sum()))
        counts[sources.cumsum(0)[pre] - 1, targets.cumsum(0)[post] - 1] = self.counts[inside]
        return counts

    @cached_property
    def real_pathway(self) -> list[Tensor]:
        return self._pathway(shuffled=False)

    @cached_property
    def shuffled_pathway(self) -> list[Tensor]:
        """One shuffle serves all the layers of a model."""
        return self._pathway(shuffled=True)

    def _pathway(self, shuffled: bool) -> list[Tensor]:
        """PN→KC and KC→MBON, as shares of each source's output; and APL's hold on each KC, up to 1."""
        matrices = self.between("PN", "KC", shuffled), self.between("KC", "MBON", shuffled)
        apl = self.between("APL", "KC").sum(0)
        apl = apl if apl.any() else self.between("KC", "APL").sum(1)  # the stand-in, which `inspect` declares
        return [
            *(one / one.sum(1, keepdim=True).clamp(min=1e-30) for one in matrices),
            apl / apl.max().clamp(min=1e-30),
        ]
