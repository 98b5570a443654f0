"""A loop of attention and mushroom bodies beside a brain, as one operator.

Each chunk waits for the brain's response to the one before it, so torch would be called thousands of times for a few
tokens each. Here all the chunks are one call of hybrid.c each way, and each weight's gradient is one product.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from nightloop.kernels.circuit import CircuitPass, Inputs, inputs_for
from nightloop.kernels.hybrid_sublayers import Arrays, Weights, arrays_for, fits, is_ours, summed_products, weights_of
from nightloop.kernels.native import WIDEST_VECTOR, has_hooks, product_precision, run
from nightloop.kernels.packed import packed
from nightloop.kernels.structs import struct_of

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

    def __init__(
        self,
        hybrid: Any,
        x: Tensor,
        interface: Interface,
        circuit: Inputs,
        weights: list[Weights],
        precision: torch.dtype,
    ) -> None:
        batch, length, width = x.shape
        drives = (length - 1) // hybrid.chunk
        self.chunk = hybrid.chunk
        self.precision = precision
        branches = [sublayer.branch for sublayer in hybrid.loop.sublayers]
        self.sublayers: list[Arrays] = [arrays_for(*pair, x, precision) for pair in zip(branches, weights, strict=True)]
        self.rooms = x.new_empty(batch, max(arrays.room(hybrid.chunk) for arrays in self.sublayers))

        neurons = len(circuit.driven)
        rank = len(interface.down)
        self.maps = (
            packed(interface.down, rank, width, precision),
            packed(interface.up, neurons, rank, precision),
            packed(interface.read, rank, neurons, precision),
            packed(interface.back, width, rank, precision),
        )
        self.stream = x.clone(memory_format=torch.contiguous_format)
        self.pooled = x.new_zeros(drives + 1, batch, width)
        self.offsets = torch.empty_like(self.pooled)
        self.offsets[0] = interface.first_offset
        self.narrow = x.new_empty(drives, batch, rank).copy_(interface.down_bias)
        self.latents = torch.empty_like(self.narrow)
        self.circuit = CircuitPass(x.new_empty(batch, drives, neurons), circuit)

    def forward(self) -> None:
        run("hybrid_forward", self._struct())

    def backward(self, d_stream: Tensor, d_latents: Tensor, d_raw: Tensor, d_firing: Tensor) -> list[Any]:
        """Give the gradients of the interface, of the circuit, and of each sublayer's weights.

        This turns `d_stream` into the gradient of x, and changes `d_latents` too.
        """
        circuit = self.circuit
        precision = self.precision
        for arrays in self.sublayers:
            arrays.prepare_gradients(precision)
        d_circuit = circuit.prepare_gradients(d_view=torch.empty_like(circuit.view), d_firing=d_firing)
        d_pooled = torch.zeros_like(self.pooled)
        d_offsets = torch.zeros_like(self.offsets)
        d_narrow = torch.empty_like(self.narrow)
        gradients = struct_of([d_circuit, d_stream, d_latents, d_raw, d_pooled, d_offsets, d_narrow])
        run("hybrid_backward", self._struct(), gradients)

        d_interface = Interface(
            down=summed_products(d_narrow, self.pooled[:-1], precision),
            down_bias=d_narrow.sum((0, 1)),
            up=summed_products(circuit.d_raw, self.narrow.transpose(0, 1), precision),
            read=summed_products(d_latents.transpose(0, 1), circuit.view, precision),
            back=summed_products(d_offsets[1:], self.latents, precision),
            first_offset=d_offsets[0].sum(0),
        )
        d_weights = [gradient for arrays in self.sublayers for gradient in arrays.gradients(precision)]
        return [*d_interface, *circuit.gradients(), *d_weights]

    def _struct(self) -> Tensor:
        """Give the struct `hybrid`."""
        self._parts = (struct_of(arrays.struct() for arrays in self.sublayers), self.circuit.struct())
        sizes = (*self.stream.shape, self.chunk, len(self.sublayers), self.rooms.shape[1])
        arrays = (self.stream, self.pooled, self.offsets, self.narrow, self.latents, self.rooms)
        return struct_of([sizes, self._parts, self.maps, arrays])


class RunPass(torch.autograd.Function):
    """Gives a pass's stream, latents, raw drives and mean activity. `inputs` are all that it has gradients for."""

    @staticmethod
    def forward(ctx: Any, own: HybridPass, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        own.forward()
        ctx.own = own
        return own.stream.clone(), own.latents.clone(), own.circuit.raw.detach(), own.circuit.firing()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_stream: Tensor, d_latents: Tensor, d_raw: Tensor, d_firing: Tensor) -> Any:
        d_stream, d_latents = (d.clone(memory_format=torch.contiguous_format) for d in (d_stream, d_latents))
        with torch.autocast("cpu", enabled=False):
            return None, d_stream, *ctx.own.backward(d_stream, d_latents, d_raw.contiguous(), d_firing)


def run_in_chunks(x: Tensor, hybrid: Any, state: Any, context: Any) -> Any:
    # The state that this leaves has no gradient. Training, which is told by `auxiliary`, never reads it.
    may_need_states_gradient = torch.is_grad_enabled() and context.auxiliary is None
    if state is not None or context.start or may_need_states_gradient or not _fits(hybrid, x):
        return NotImplemented
    precision = product_precision()
    with torch.autocast("cpu", enabled=False):
        return _run_from_rest(x, hybrid, precision, wants_traces=context.auxiliary is not None)


def _run_from_rest(x: Tensor, hybrid: Any, precision: torch.dtype, wants_traces: bool) -> Any:
    """All is in fp32, but for the operands of the dense products."""
    brain = hybrid.brain
    batch, length, _ = x.shape
    drives = (length - 1) // hybrid.chunk
    circuit = brain.circuit()
    inputs = inputs_for(batch, len(brain.driven), circuit, brain.at_rest(batch), at_rest=True)
    if inputs is None:
        return NotImplemented

    interface = _interface_of(hybrid)
    weights = [weights_of(sublayer) for sublayer in hybrid.loop.sublayers]
    with torch.no_grad():
        own = HybridPass(hybrid, x, interface, inputs, weights, precision)
    all_weights = [weight for of_sublayer in weights for weight in of_sublayer]
    y, latents, raw, firing = RunPass.apply(own, x, *interface, *inputs.trained, *all_weights)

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
