"""A brain's whole response to its drives, from circuit.c."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nightloop.kernels.native import dense, is_bf16, run
from nightloop.kernels.sparse import NO_SWEEP, Method, Sweep
from nightloop.kernels.structs import struct_of

CELLS = ("Rate", "Lif", "Integrator")
"""The classes of cells, numbered as in neurons.h. They are known by name, as an export has its own."""
VIEWS = ("spike", "rate", "current")
ROWS_A_BAND = 4
SCRATCH_ROWS = 2
"""Both are as in circuit.c."""
NOTES = 5
"""The floats in circuit.h's `notes`, of which the last is the sum of the activity."""


class Trained(NamedTuple):
    """What has a gradient, apart from the drives. What a brain lacks is None."""

    activity: Any
    membrane: Any
    gain: Any
    factors: Tensor


class Inputs(NamedTuple):
    """All that circuit.c is given, apart from the drives."""

    trained: Trained
    driven: Tensor
    sweeps: int
    cells: int
    view: int
    normalise: bool
    first: Method
    later: Method
    back: Method


def inputs_for(batch: int, neurons: int, circuit: Any, before: Any, at_rest: bool) -> Inputs | None:
    """Arrange a circuit for C. None if C does not have its cells, or its edges."""
    kind = type(circuit.cells).__name__
    if kind not in CELLS or getattr(circuit.cells, "steps", 1) != 1:
        return None
    first = later = back = NO_SWEEP
    if circuit.synapses:
        there = circuit.synapses.to_targets
        if not isinstance(there, Sweep) or there.neurons != neurons:
            return None
        later = there.method_for(batch, spikes=kind != "Rate")
        first = there.method_for(batch, spikes=False) if at_rest else later
        back = circuit.synapses.to_sources.method_for(batch, spikes=False)

    unused = circuit.strength.new_zeros(())
    leak = unused if kind == "Rate" else circuit.cells.leak()
    analog = unused if circuit.analog is None else circuit.analog
    trained = Trained(
        activity=dense(before.activity, batch, neurons) if circuit.synapses else None,
        membrane=dense(before.membrane, batch, neurons) if kind == "Integrator" else None,
        gain=dense(circuit.gain, neurons) if circuit.synapses else None,
        factors=dense(torch.stack([circuit.strength, leak, analog]), 3),
    )
    return Inputs(
        trained=trained,
        driven=dense(circuit.driven, neurons),
        sweeps=circuit.sweeps,
        cells=CELLS.index(kind),
        view=VIEWS.index(circuit.view),
        normalise=circuit.normalise,
        first=first,
        later=later,
        back=back,
    )


class CircuitPass:
    """One pass over the drives `raw` [B, T, neurons], outside autograd. It holds the arrays of circuit.h."""

    def __init__(self, raw: Tensor, inputs: Inputs) -> None:
        batch, length, neurons = raw.shape
        activity, membrane, _, factors = inputs.trained
        self.raw = raw
        self.inputs = inputs
        self.view = torch.empty_like(raw)
        self.levels = factors.new_empty(length, inputs.sweeps, batch, neurons)
        self.notes = factors.new_zeros(batch, length, NOTES)
        self.last_drive = factors.new_empty(batch, neurons)
        self.activity = torch.empty_like(self.last_drive) if activity is None else activity.clone()
        self.membrane = None if membrane is None else membrane.clone()

    @property
    def levels_seen(self) -> Tensor:
        """The levels after each drive's last sweep, [B, T, neurons]."""
        return self.levels[:, -1].transpose(0, 1)

    def firing(self) -> Tensor:
        return self.notes[..., -1].sum() / self.levels.numel()

    def struct(self) -> Tensor:
        """Give the struct `circuit`, with fresh scratch space. That depends on the threads, which may have changed."""
        inputs = self.inputs
        methods = (inputs.first, inputs.later, inputs.back)
        sweep_room = max(methods, key=lambda method: method.room).scratch()
        self._rooms = (sweep_room, self.notes.new_empty(torch.get_num_threads(), SCRATCH_ROWS, self.raw.shape[2]))
        options = (inputs.sweeps, inputs.cells, inputs.view, inputs.normalise, is_bf16(self.raw))
        sweepers = [(method.number, method.edges) for method in methods]
        given = (inputs.driven, *inputs.trained, self.raw)
        outputs = (self.view, self.levels, self.notes, self.last_drive, self.activity, self.membrane)
        return struct_of([self.raw.shape, options, sweepers, given, outputs, self._rooms])

    def prepare_gradients(
        self, *, d_view: Tensor, d_firing: Any, d_drive: Any = None, d_activity: Any = None, d_membrane: Any = None
    ) -> Tensor:
        """Take the gradients of the outputs, where None stands for zeros. Give the struct `circuit_gradients`."""
        self.d_raw = torch.empty_like(self.raw)
        batch, _, neurons = self.raw.shape
        d_gains = self.notes.new_zeros(math.ceil(batch / ROWS_A_BAND), neurons)
        d_factors = self.notes.new_zeros(batch, len(self.inputs.trained.factors))
        self._d_trained = Trained(self._own(d_activity), self._own(d_membrane), d_gains, d_factors)
        d_currents = torch.empty_like(self.last_drive)
        d_each_activity = self.notes.new_zeros(()) if d_firing is None else d_firing / self.levels.numel()
        d_others = (self._own(d_drive), d_each_activity, d_currents)
        self._gradients = (self.d_raw, d_view, *self._d_trained, *d_others)
        return struct_of(self._gradients)

    def gradients(self) -> list[Tensor | None]:
        """Give the gradient of each of `inputs.trained`."""
        d_activity, d_membrane, d_gains, d_factors = self._d_trained
        gradients = (d_activity, d_membrane, d_gains.sum(0), d_factors.sum(0))
        return [None if own is None else d for own, d in zip(self.inputs.trained, gradients, strict=True)]

    def _own(self, gradient: Tensor | None) -> Tensor:
        """Copy a gradient [B, neurons] for C to change. None stands for zeros."""
        if gradient is None:
            return torch.zeros_like(self.last_drive)
        return gradient.clone(memory_format=torch.contiguous_format)


class Respond(torch.autograd.Function):
    """Gives a pass's view, last drive, mean activity, and last activity and membrane."""

    @staticmethod
    def forward(ctx: Any, own: CircuitPass, raw: Tensor, *trained: Tensor | None) -> tuple[Tensor | None, ...]:
        run("circuit_forward", own.struct(), 0, raw.shape[1])
        ctx.own = own
        ctx.set_materialize_grads(False)
        # Aliases are returned, or the outputs and `ctx` would keep each other alive.
        membrane = None if own.membrane is None else own.membrane.detach()
        return own.view.detach(), own.last_drive.detach(), own.firing(), own.activity.detach(), membrane

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_view: Any, d_drive: Any, d_firing: Any, d_activity: Any, d_membrane: Any) -> Any:
        own = ctx.own
        d_view = torch.zeros_like(own.view) if d_view is None else d_view.contiguous()
        gradients = own.prepare_gradients(
            d_view=d_view, d_firing=d_firing, d_drive=d_drive, d_activity=d_activity, d_membrane=d_membrane
        )
        run("circuit_backward", own.struct(), gradients, 0, d_view.shape[1])
        return None, own.d_raw, *own.gradients()


def respond(drives: Tensor, circuit: Any, before: Any, at_rest: bool) -> Any:
    batch, _, neurons = drives.shape
    inputs = inputs_for(batch, neurons, circuit, before, at_rest)
    if inputs is None or not drives.is_floating_point():
        return NotImplemented
    drives = drives.contiguous()
    with torch.no_grad():
        own = CircuitPass(drives.detach(), inputs)
    view, last_drive, firing, *after = Respond.apply(own, drives, *inputs.trained)
    return view, own.levels_seen, last_drive, firing, after
