"""A brain's response in C, against the plain operator in fp64."""

import copy

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from nightloop.kernels import circuit as kernel
from nightloop.kernels import native
from nightloop.models.modules.brain import CELLS
from nightloop.models.modules.circuit import Circuit, Excitation, respond
from nightloop.models.modules.neurons import THRESHOLD
from nightloop.models.modules.synapses import Synapses
from tests.kernels.test_sparse import edges

OPTIONS = st.fixed_dictionaries(
    {
        "neuron": st.sampled_from(list(CELLS)),
        "view": st.sampled_from(["spike", "rate", "current"]),
        "normalise": st.booleans(),
        "wired": st.booleans(),
        "at_rest": st.booleans(),
        "sweeps": st.integers(1, 3),
        "batch": st.sampled_from([1, 2, 3, 9, 33]),
        "length": st.integers(1, 4),
        "neurons": st.sampled_from([5, 37, 64]),
    }
)


def outcome(operator, dtype, *, neuron, view, normalise, wired, at_rest, sweeps, batch, length, neurons):
    """Every output, and the gradient of every input. The last is how near to its threshold any cell came."""
    torch.manual_seed(0)
    weights, targets, sources = edges(neurons, 4 * neurons, seed=0)
    synapses = Synapses(weights / 3, targets, sources, neurons) if wired else None
    cells = CELLS[neuron]()
    activity = torch.rand(batch, neurons)
    inputs = [
        torch.randn(batch, length, neurons).bfloat16().float(),
        activity if at_rest or neuron == "rate" else activity.round(),
        torch.randn(batch, neurons),
        torch.rand(neurons) + 0.5,
        torch.tensor(1.7),
        torch.tensor(0.3),
    ]
    exact = torch.promote_types(dtype, torch.float32)
    inputs = [tensor.to(exact).requires_grad_() for tensor in inputs]
    drives, activity, membrane, gain, strength, analog = inputs
    cells = copy.deepcopy(cells).to(exact)
    margins = [1.0]
    if neuron != "rate":
        cells.raw_tau.data += 0.4
        scale = cells.leak() if neuron == "spiking" else 1
        cells.register_forward_pre_hook(lambda _, level: margins.append((level[0] * scale - THRESHOLD).abs().min()))
    circuit = Circuit(
        cells=cells,
        synapses=synapses and synapses.to(exact),
        sweeps=sweeps if wired else 1,
        gain=gain,
        strength=strength,
        driven=(torch.arange(neurons) % 4 > 0).to(exact),
        normalise=normalise,
        view=view,
        analog=None if view == "spike" else analog,
    )
    before = Excitation(activity, membrane if neuron == "integrating" else None)
    seen, level, *others, after = operator(drives.to(dtype), circuit, before, at_rest)
    outputs = [output for output in (seen, *others, *after) if output is not None]
    total = sum((output * torch.arange(output.numel()).view_as(output).cos()).sum() for output in outputs)
    gradients = torch.autograd.grad(total, [*inputs, *cells.parameters()], materialize_grads=True)
    return [*outputs, level, *gradients], min(margins)


def check(dtype, tolerance, options):
    expected, margin = outcome(respond, torch.float64, **options)
    assume(margin > 1e-5)  # or rounding may flip a spike
    actual, _ = outcome(kernel.respond, dtype, **options)
    for own, plain in zip(actual, expected, strict=True):
        assert (own - plain).norm() <= tolerance * (plain.norm() + 1)


@pytest.mark.parametrize("build", native.usable_builds())
@settings(max_examples=50)
@given(OPTIONS)
def test_values_and_every_gradient(build, options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NIGHTLOOP_KERNELS", build)
        check(torch.float32, 2e-4, options)


@settings(max_examples=10)
@given(OPTIONS)
def test_drives_and_views_in_bf16(options):
    check(torch.bfloat16, 3e-2, options)


def test_a_large_graph_whose_sweeps_differ_in_their_layouts_and_threads_change_nothing():
    fields = {"neuron": "integrating", "view": "current", "normalise": True, "wired": True, "at_rest": True}
    options = fields | {"sweeps": 1, "batch": 3, "length": 2, "neurons": 8200}
    alone, _ = outcome(kernel.respond, torch.float32, **options)
    expected, _ = outcome(respond, torch.float64, **options)
    torch.testing.assert_close(alone, expected, check_dtype=False, rtol=2e-3, atol=2e-3)
    torch.set_num_threads(3)
    try:
        threaded, _ = outcome(kernel.respond, torch.float32, **options)
    finally:
        torch.set_num_threads(1)
    torch.testing.assert_close(threaded, alone, rtol=0, atol=0)
