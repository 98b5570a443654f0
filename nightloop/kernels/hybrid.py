"""A loop of attention and mushroom bodies beside a brain, as one operator.

Each chunk waits for the brain's response to the one before it, so torch would be called thousands of times for a few
tokens each. Here a chunk is one call of hybrid.c and one of circuit.c, and each weight's gradient is one product.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from nightloop.kernels.circuit import CircuitPass, Inputs, inputs_for
from nightloop.kernels.hybrid_sublayers import Arrays, Weights, arrays_for, fits, is_ours, summed_products, weights_of
from nightloop.kernels.native import WIDEST_VECTOR, dense, has_hooks, run

LONGEST_CHUNK = 64
"""With longer chunks, torch is called seldom enough."""


class Interface(NamedTuple):
    """The maps from a chunk's standardised mean into the brain, and from the brain's view to the next offset."""

    down: Tensor
    down_bias: Tensor
    up: Tensor
    read: Tensor
    back: Tensor
    first_offset: Tensor


class HybridPass:
    """One pass over x [B, T, d], with all that it keeps for the way back. Each chunk but the last drives the brain."""

    def __init__(self, hybrid: Any, x: Tensor, interface: Interface, circuit: Inputs, weights: list[Weights]) -> None:
        batch, length, width = x.shape
        self.drives = (length - 1) // hybrid.chunk
        self.interface = interface
        branches = [sublayer.branch for sublayer in hybrid.loop.sublayers]
        self.sublayers: list[Arrays] = [arrays_for(*pair, x) for pair in zip(branches, weights, strict=True)]
        room = max(arrays.room(hybrid.chunk) for arrays in self.sublayers)
        self.rooms = x.new_empty(batch, room)
        self.shape = torch.tensor([batch, length, width, hybrid.chunk, len(branches), room], device="cpu")

        neurons, rank = interface.up.shape
        self.stream = x.clone(memory_format=torch.contiguous_format)
        self.pooled = x.new_zeros(self.drives + 1, batch, width)
        self.narrow = x.new_empty(self.drives, batch, rank)
        self.latents = x.new_empty(self.drives, batch, rank)
        self.circuit = CircuitPass(x.new_empty(batch, self.drives, neurons), circuit)

    def forward(self) -> None:
        maps = self.interface
        down, up, read, back = (weight.T for weight in (maps.down, maps.up, maps.read, maps.back))
        table = self._table()
        raws = self.circuit.raw.unbind(1)
        views = self.circuit.view.unbind(1)
        offsets = dense(maps.first_offset, *self.pooled.shape[1:])
        for chunk, pooled in enumerate(self.pooled):
            run("chunk_forward", self.stream, pooled, offsets, table, self.rooms, self.shape, chunk)
            if chunk == self.drives:
                return
            narrow = torch.addmm(maps.down_bias, pooled, down, out=self.narrow[chunk])
            torch.mm(narrow, up, out=raws[chunk])
            self.circuit.forward(chunk, chunk + 1)
            offsets = torch.mm(views[chunk], read, out=self.latents[chunk]) @ back

    def backward(self, d_stream: Tensor, d_latents: Tensor, d_raw: Tensor, d_firing: Tensor) -> None:
        """Go back through the chunks. This turns `d_stream` into the gradient of x, and changes `d_latents` too."""
        maps = self.interface
        circuit = self.circuit
        for arrays in self.sublayers:
            arrays.prepare_gradients()
        table = self._table()
        d_view = torch.empty_like(circuit.view)
        circuit.prepare_gradients(d_view=d_view, d_firing=d_firing)
        self.d_latents = d_latents
        self.d_narrow = torch.empty_like(self.narrow)
        self.d_offsets = torch.zeros_like(self.pooled)
        d_pooled = torch.zeros_like(self.pooled[0])
        for chunk in range(self.drives, -1, -1):
            d_offsets = self.d_offsets[chunk]
            run("chunk_backward", d_stream, d_offsets, d_pooled, self.stream, table, self.rooms, self.shape, chunk)
            if chunk == 0:
                return
            drive = chunk - 1
            torch.mm(d_latents[drive].addmm_(d_offsets, maps.back), maps.read, out=d_view[:, drive])
            circuit.backward(drive, chunk)
            d_drive = circuit.d_raw[:, drive].add_(d_raw[:, drive])
            d_pooled = torch.mm(d_drive, maps.up, out=self.d_narrow[drive]) @ maps.down

    def gradients(self, precision: torch.dtype) -> list[Tensor | None]:
        """Give the gradients of the interface, of the circuit, and of each sublayer's weights."""
        d_interface = Interface(
            down=summed_products(self.d_narrow, self.pooled[:-1]),
            down_bias=self.d_narrow.sum((0, 1)),
            up=summed_products(self.circuit.d_raw, self.narrow.transpose(0, 1)),
            read=summed_products(self.d_latents.transpose(0, 1), self.circuit.view),
            back=summed_products(self.d_offsets[1:], self.latents),
            first_offset=self.d_offsets[0].sum(0),
        )
        d_weights = [gradient for arrays in self.sublayers for gradient in arrays.gradients(precision)]
        return [*d_interface, *self.circuit.gradients(), *d_weights]

    def _table(self) -> Tensor:
        return torch.tensor([arrays.struct() for arrays in self.sublayers], device="cpu")


class RunPass(torch.autograd.Function):
    """Gives a pass's stream, latents, raw drives and mean activity. `inputs` are all that it has gradients for."""

    @staticmethod
    def forward(ctx: Any, own: HybridPass, precision: torch.dtype, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        own.forward()
        ctx.own = own
        ctx.precision = precision
        return own.stream.clone(), own.latents.clone(), own.circuit.raw.clone(), own.circuit.firing()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_stream: Tensor, d_latents: Tensor, d_raw: Tensor, d_firing: Tensor) -> Any:
        d_stream, d_latents = (d.clone(memory_format=torch.contiguous_format) for d in (d_stream, d_latents))
        with torch.autocast("cpu", enabled=False):
            ctx.own.backward(d_stream, d_latents, d_raw, d_firing)
            return None, None, d_stream, *ctx.own.gradients(ctx.precision)


def run_in_chunks(x: Tensor, hybrid: Any, state: Any, context: Any) -> Any:
    # The state that this leaves has no gradient. Training, which is told by `auxiliary`, never reads it.
    may_need_states_gradient = torch.is_grad_enabled() and context.auxiliary is None
    if state is not None or context.start or may_need_states_gradient or not _fits(hybrid, x):
        return NotImplemented
    precision = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32
    with torch.autocast("cpu", enabled=False):
        return _run_from_rest(x, hybrid, precision, wants_traces=context.auxiliary is not None)


def _run_from_rest(x: Tensor, hybrid: Any, precision: torch.dtype, wants_traces: bool) -> Any:
    """All is in fp32, but for the products that give the sublayers' weights their gradients."""
    brain = hybrid.brain
    batch, length, _ = x.shape
    drives = (length - 1) // hybrid.chunk
    circuit = brain.circuit()
    inputs = inputs_for((batch, drives, len(brain.driven)), x.dtype, circuit, brain.at_rest(batch), at_rest=True)
    if inputs is None:
        return NotImplemented

    interface = _interface_of(hybrid)
    weights = [weights_of(sublayer) for sublayer in hybrid.loop.sublayers]
    with torch.no_grad():
        own = HybridPass(hybrid, x, interface, inputs, weights)
    all_weights = [weight for of_sublayer in weights for weight in of_sublayer]
    y, latents, raw, firing = RunPass.apply(own, precision, x, *interface, *inputs.trained, *all_weights)

    traces = []
    if wants_traces:
        reached = F.layer_norm(raw, raw.shape[-1:], circuit.strength * circuit.driven, eps=1e-6)
        by_chunk = zip(reached.unbind(1), own.circuit.levels_seen.split(1, dim=1), latents[:, :, None], strict=True)
        traces = [(*of_chunk, firing) for of_chunk in by_chunk]  # penalties take the mean over all chunks anyway
    chunk_sum = brain.norm(y[:, drives * hybrid.chunk :]).sum(1, keepdim=True)
    loop_state = [arrays.state() for arrays in own.sublayers]
    excitation = (own.circuit.activity, own.circuit.membrane)
    return y, (loop_state, excitation, latents[-1, :, None], chunk_sum), traces


def _fits(hybrid: Any, x: Tensor) -> bool:
    _, length, width = x.shape
    if x.dtype != torch.float32 or width % WIDEST_VECTOR or hybrid.chunk > min(length - 1, LONGEST_CHUNK):
        return False
    if has_hooks(hybrid.loop):
        return False
    return is_ours(hybrid.loop, "Chain") and hybrid.brain.normalise and all(map(fits, hybrid.loop.sublayers))


def _interface_of(hybrid: Any) -> Interface:
    brain = hybrid.brain
    return Interface(
        down=brain.down.weight * brain.norm.weight,
        down_bias=brain.down(brain.norm.bias),
        up=brain.up.weight,
        read=brain.read.weight * brain.watched,
        back=hybrid.back.weight,
        first_offset=hybrid.back(brain.latent(brain.raw_rest.sigmoid())),
    )
