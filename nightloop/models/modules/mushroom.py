import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nightloop.models.modules.graph import Wiring
from nightloop.models.modules.neurons import Lif, Rate
from nightloop.models.modules.norms import RmsNorm
from nightloop.models.modules.parts import Context, State, exact, linear


class MushroomBody(nn.Module):
    """Only the way into the projection neurons and the way out of the output neurons are learned."""

    to_kenyon: Tensor
    to_output: Tensor
    apl: Tensor

    def __init__(
        self, *, d_model: int, graph: Wiring, copies: int, wiring: str, sparsity: float, neuron: str, steps: int
    ) -> None:
        super().__init__()
        pathway = graph.shuffled_pathway if wiring == "shuffled" else graph.real_pathway
        for name, fixed in zip(("to_kenyon", "to_output", "apl"), pathway, strict=True):
            self.register_buffer(name, fixed)
        (projection, kenyon), output = self.to_kenyon.shape, self.to_output.shape[1]
        self.copies, self.winners = copies, max(1, round(sparsity * kenyon))
        self.up = linear(d_model, copies * projection)
        self.norm, self.raw_apl = RmsNorm(copies * kenyon), nn.Parameter(torch.zeros(()))
        self.cells = Lif(steps) if neuron == "spiking" else Rate()
        self.down = linear(copies * output, d_model, gain=0)

    def forward(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        return self.down((self.kenyon_cells(x) @ self.to_output).flatten(2)), None

    def kenyon_cells(self, x: Tensor) -> Tensor:
        """[B, T, copies, cells]. Winners are chosen by their current: among spikes, every choice would be a tie."""
        h = self.up(x).unflatten(2, (self.copies, -1)) @ self.to_kenyon
        h = exact(self.norm(h.flatten(2))).view_as(h)
        h = h - F.softplus(self.raw_apl) * h.relu().mean(-1, keepdim=True) * self.apl
        currents, winners = h.topk(self.winners)
        return torch.zeros_like(h).scatter(-1, winners, self.cells(currents))
