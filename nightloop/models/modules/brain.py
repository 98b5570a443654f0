"""A whole connectome as a recurrent cell, alone or beside a stack of layers."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nightloop.kernels.native import tuned
from nightloop.models.modules.circuit import Circuit, Excitation, Response, respond
from nightloop.models.modules.graph import Wiring
from nightloop.models.modules.neurons import Integrator, Lif, Rate
from nightloop.models.modules.norms import LayerNorm
from nightloop.models.modules.parts import Context, State, exact, linear, small_linear, without_autocast
from nightloop.models.modules.synapses import Synapses

RESTING_ACTIVITY = 0.05
UNNORMALISED_GAIN = 0.5
"""Where no norm sets the drive's scale, this does. An input of variance 1 then fires a third of the cells."""
CELLS = {"spiking": Lif, "integrating": Integrator, "rate": Rate}


class Trace(NamedTuple):
    """What T drives did to the brain, as in `Response`, and the latents [B, T, rank] that were read from it."""

    last_drive: Tensor
    level: Tensor
    latent: Tensor
    firing: Tensor


@tuned("pointwise")
def participation_ratio(vectors: Tensor) -> Tensor:
    """Measure in how many directions a batch [B, n] differs, from 1 to B."""
    centred = vectors - vectors.mean(0)
    gram = centred @ centred.T
    gram = gram / gram.trace().clamp(min=1e-12)
    ratio = gram.trace().square() / gram.square().sum().clamp(min=1e-12)
    return ratio.clamp(1, len(vectors))


@tuned("thin")
def thin_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Map x [..., inputs] by a weight [outputs, inputs], of which one side is the cells and the other the rank."""
    return F.linear(x, weight)


class Penalties(nn.Module):
    """A brain's auxiliary losses. Without them firing dies down, and the interfaces collapse to a few directions.

    Each keyword is the weight of the method of that name. `up` is the map [neurons, rank] into the brain.
    """

    def __init__(self, **weights: float) -> None:
        super().__init__()
        self.weights = weights

    def forward(self, traces: list[Trace], up: Tensor) -> list[Tensor]:
        with without_autocast(up):
            return [weight * getattr(self, name)(traces, up) for name, weight in self.weights.items() if weight]

    def firing(self, traces: list[Trace], up: Tensor) -> Tensor:
        """Penalise a mean activity other than the resting one."""
        mean_activity = torch.stack([trace.firing for trace in traces]).mean()
        return (mean_activity - RESTING_ACTIVITY).square()

    def orthogonality(self, traces: list[Trace], up: Tensor) -> Tensor:
        """Penalise directions of the drive that overlap."""
        directions = F.normalize(up, dim=0)
        return (directions.T @ directions - torch.eye(up.shape[1], device=up.device)).square().mean()

    def participation(self, traces: list[Trace], up: Tensor) -> Tensor:
        """Penalise a batch whose last drives, or whose last latents, differ in few directions."""
        batch = len(traces[0].latent)
        if batch < 3:  # two vectors always differ in one direction
            return up.new_zeros(())
        ratios = []
        for trace in traces:
            ratios.append(participation_ratio(trace.last_drive))
            ratios.append(participation_ratio(trace.latent[:, -1]))
        shortfalls = (1 - torch.stack(ratios) / (batch - 1)).relu()
        return shortfalls.sum() / len(traces)


def port_mask(kind: str, marked: Tensor) -> Tensor:
    """Choose the cells that are driven or read: all, the marked ones, or as many at random. The mask is 0 or 1."""
    shuffled = marked[torch.randperm(len(marked))]  # always drawn, so that a seed gives later weights the same values
    masks = {"all": torch.ones_like(marked), "real": marked, "random": shuffled}
    return masks[kind].float()


class Brain(nn.Module):
    """A whole connectome as a recurrent cell. Each token drives the brain, which is then read.

    A sweep sends the cells' activity along every edge once. The gains have floors, so training cannot silence the
    circuit, though the read-out stays free to ignore it. The state is the cells' excitation.
    Unless `normalise`, it has no norm anywhere.
    """

    driven: Tensor
    watched: Tensor

    def __init__(
        self,
        *,
        d_model: int,
        graph: Wiring,
        rank: int,
        neuron: str,
        view: str,
        sweeps: int,
        wiring: str,
        input_ports: str,
        output_ports: str,
        normalise: bool = True,
        read_at_rest: bool = False,
        **penalties: float,
    ) -> None:
        super().__init__()
        neurons = len(graph.sign)
        self.view = view
        self.sweeps = sweeps
        self.normalise = normalise
        self.norm = LayerNorm(d_model) if normalise else nn.Identity()
        self.down = small_linear(d_model, rank) if normalise else linear(d_model, rank, gain=UNNORMALISED_GAIN)
        self.up = linear(rank, neurons, gain=1)
        self.read = linear(neurons, rank, gain=1)
        self.raw_drive = nn.Parameter(torch.zeros(()))
        self.raw_step = nn.Parameter(torch.zeros(()))
        self.cells = CELLS[neuron]()
        self.penalties = Penalties(**penalties)
        if view != "spike":
            self.raw_analog = nn.Parameter(torch.tensor(-1.0))
        self.register_buffer("driven", port_mask(input_ports, graph.inputs))
        self.register_buffer("watched", port_mask(output_ports, graph.outputs))
        self.synapses = None
        if wiring != "none":
            self.synapses = Synapses(*graph.synapses(shuffled=wiring == "shuffled"), neurons)
            self.raw_gain = nn.Parameter(torch.zeros(neurons))
        if self.synapses or read_at_rest:
            self.raw_rest = nn.Parameter(torch.full((neurons,), RESTING_ACTIVITY).logit())

    def forward(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        trace, state = self.run(self.norm(x), state)
        if context.auxiliary is not None:
            context.auxiliary += self.penalties([trace], self.up.weight)
        return trace.latent, state

    def run(self, normed: Tensor, state: State) -> tuple[Trace, State]:
        """Drive the brain with each of normed [B, T, d] in turn. Return the trace, and the state after it."""
        drives = thin_linear(self.down(normed), self.up.weight)  # [B, T, neurons]
        before = Excitation(*state) if state else self.at_rest(len(drives))
        response = Response(*respond(drives, self.circuit(), before, at_rest=not state))  # a kernel gives a plain tuple
        latent = self.latent(response.view)
        trace = Trace(last_drive=response.last_drive, level=response.level, latent=latent, firing=response.firing)
        return trace, tuple(response.after)

    def latent(self, view: Tensor) -> Tensor:
        """Read the watched cells of view [..., neurons] into [..., rank]."""
        return exact(thin_linear(view, self.read.weight * self.watched))

    def at_rest(self, batch: int) -> Excitation:
        shape = (batch, len(self.driven))
        activity = self.raw_rest.sigmoid().expand(shape) if self.synapses else None
        membrane = self.driven.new_zeros(shape) if isinstance(self.cells, Integrator) else None
        return Excitation(activity, membrane)

    def circuit(self) -> Circuit:
        step = 1 + F.softplus(self.raw_step)
        return Circuit(
            cells=self.cells,
            synapses=self.synapses,
            sweeps=self.sweeps,
            gain=step * (0.5 + F.softplus(self.raw_gain)) if self.synapses else None,
            strength=step * (1 + F.softplus(self.raw_drive)),
            driven=self.driven,
            normalise=self.normalise,
            view=self.view,
            analog=F.softplus(self.raw_analog) if self.view != "spike" else None,
        )


@tuned("hybrid")
def run_in_chunks(x: Tensor, hybrid: Any, state: State, context: Context) -> tuple[Tensor, State, list[Trace]]:
    """Run the loop and the brain of an `Interleaved` in turns. Return the output, the state, and each drive's trace."""
    brain = hybrid.brain
    chunk = hybrid.chunk
    if state is None:
        state = (None, None, brain.latent(brain.raw_rest.sigmoid()), 0)
    loop_state, excitation, latent, chunk_sum = state
    start = context.start
    borders = list(range(chunk - start % chunk, x.shape[1], chunk))
    outputs = []
    traces = []
    for piece, ids in zip(x.tensor_split(borders, dim=1), context.ids.tensor_split(borders, dim=1), strict=True):
        if start and start % chunk == 0:  # a chunk has just ended, and its mean drives the brain
            trace, excitation = brain.run(torch.div(chunk_sum, chunk), excitation)
            traces.append(trace)
            latent = trace.latent  # [B, 1, rank]
            chunk_sum = 0
        piece_context = replace(context, ids=ids, start=start, offset=hybrid.back(latent), wanted=0)
        y, loop_state = hybrid.loop(piece, loop_state, piece_context)
        outputs.append(y)
        chunk_sum = chunk_sum + brain.norm(y).sum(1, keepdim=True)  # [B, 1, d]
        start += ids.shape[1]
    return torch.cat(outputs, dim=1), (loop_state, excitation, latent, chunk_sum), traces


class Interleaved(nn.Module):
    """A loop that runs chunk by chunk beside a brain. Its sublayers read the brain, and then the chunk drives it.

    The other order would leak the future. Chunks end at fixed positions, so decoding equals one pass. The state is
    the loop's state, the brain's excitation, what was last read, and the sum over the unfinished chunk.
    """

    def __init__(self, *, loop: nn.Module, chunk: int, **brain: Any) -> None:
        super().__init__()
        self.loop = loop
        self.chunk = chunk
        self.brain = Brain(**brain, read_at_rest=True)
        self.back = linear(brain["rank"], brain["d_model"], gain=0.1)

    def forward(self, x: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        y, state, traces = run_in_chunks(x, self, state, context)
        if traces and context.auxiliary is not None:
            context.auxiliary += self.brain.penalties([Trace(*trace) for trace in traces], self.brain.up.weight)
        return y, state
