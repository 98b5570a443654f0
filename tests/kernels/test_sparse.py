"""Every build of the C kernel, and torch's CSR product, against a dense product."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nightloop.errors import InputError, NightloopError
from nightloop.kernels import native, sparse
from nightloop.kernels.digest import sources_digest
from nightloop.models.modules.synapses import Synapses


def edges(neurons, count, seed):
    """Unsorted, with empty rows and columns, and one row that has every source."""
    generator = torch.Generator().manual_seed(seed)
    targets, sources = torch.randint(max(1, neurons - neurons // 4), (2, count), generator=generator)
    keys = torch.cat([targets * neurons + sources, torch.arange(neurons) + neurons * (neurons - 1)]).unique()
    keys = keys[torch.randperm(len(keys), generator=generator)]
    return torch.randn(len(keys), generator=generator), (keys // neurons).int(), (keys % neurons).int()


def results(product, x, gain):
    x = x.clone().requires_grad_()
    gain = gain.clone().requires_grad_()
    y = product(x, gain)
    return y, *torch.autograd.grad(y, [x, gain], torch.arange(y.numel()).view_as(y).sin().to(y.dtype))


def check(neurons, count, batch, spikes, seed=0):
    weights, targets, sources = edges(neurons, count, seed)
    torch.manual_seed(seed)
    x = torch.rand(neurons, batch).T
    gain = torch.rand(neurons) + 0.5
    x = (x < 0.3).float() if spikes else x
    synapses = Synapses(weights, targets, sources, neurons)
    expected = results(
        lambda *inputs: sparse.by_index_add(weights.double(), targets, sources, *inputs), x.double(), gain.double()
    )
    if neurons < 1000:
        dense = torch.zeros(neurons, neurons).index_put((targets, sources), weights).double()
        torch.testing.assert_close(expected, results(lambda x, gain: (x * gain) @ dense.T, x.double(), gain.double()))
    actual = results(lambda x, gain: synapses(x, gain, spikes), x, gain)
    torch.testing.assert_close(actual, expected, check_dtype=False, rtol=1e-4, atol=1e-3)
    return synapses, x, gain, actual[0]


BUILDS = pytest.mark.parametrize("build", [*native.usable_builds(), "off"])


def test_the_install_built_the_kernels():
    """The tests need a compiler, though users do not."""
    assert "portable" in native.usable_builds()


@BUILDS
@settings(max_examples=40)
@given(
    st.integers(1, 200), st.integers(0, 3000), st.sampled_from([1, 2, 7, 16, 17, 32, 33, 70]), st.booleans(), st.data()
)
def test_values_and_both_gradients(build, neurons, count, batch, spikes, data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NIGHTLOOP_KERNELS", build)
        check(neurons, count, batch, spikes, data.draw(st.integers(0, 99)))


@BUILDS
@pytest.mark.parametrize(("neurons", "batch", "spikes"), [(3 * 4096, 5, False), (9001, 35, False), (9001, 35, True)])
def test_large_graphs_in_tiles_and_threads(monkeypatch, build, neurons, batch, spikes):
    monkeypatch.setenv("NIGHTLOOP_KERNELS", build)
    synapses, x, gain, alone = check(neurons, 40_000, batch, spikes)
    torch.set_num_threads(3)
    try:
        threaded = synapses(x, gain, spikes)
    finally:
        torch.set_num_threads(1)
    if build != "off":
        assert torch.equal(threaded, alone)
        assert torch.equal(synapses(x[2:3], gain, spikes), alone[2:3])


@pytest.mark.parametrize("index", [-1, 10, 2**31 - 1])
@pytest.mark.parametrize("end", [1, 2])
def test_c_never_sees_an_edge_that_leads_outside(index, end):
    broken = edges(10, 30, 0)
    broken[end][3] = index
    with pytest.raises(ValueError, match="does not join two"):
        Synapses(*broken, 10)


def test_nor_edges_that_were_loaded_later_nor_an_input_of_another_size():
    synapses = Synapses(*edges(10, 30, 0), 10)
    with pytest.raises(ValueError, match="a sweep takes"):
        synapses(torch.ones(2, 9), torch.ones(10), False)
    with pytest.raises(ValueError, match="does not join two"):
        synapses.load_state_dict(synapses.state_dict() | {"sources": synapses.sources + 5})


def test_torch_compile_traces_through_the_custom_operator():
    synapses, x, gain, _ = check(50, 300, 3, spikes=False)
    compiled = torch.compile(synapses, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(*(results(partial(module, spikes=False), x, gain) for module in (compiled, synapses)))


def test_without_a_compiler_doctor_says_so(monkeypatch, tmp_path, cli):
    monkeypatch.setattr(native, "usable_builds", dict)
    assert "CSR product" in cli(tmp_path, "doctor")
    monkeypatch.setenv("NIGHTLOOP_KERNELS", "avx2")
    with pytest.raises(InputError, match="no kernels 'avx2'"):
        native.build_in_use()


def test_a_build_from_other_sources_is_refused_unless_the_kernels_are_off(monkeypatch):
    monkeypatch.setattr(native, "sources_digest", lambda: sources_digest() ^ 1)
    monkeypatch.setattr(native, "_library", native._library.__wrapped__)
    monkeypatch.setenv("NIGHTLOOP_KERNELS", "portable")
    with pytest.raises(NightloopError, match="Install nightloop again"):
        native.build_in_use()
    monkeypatch.setenv("NIGHTLOOP_KERNELS", "off")
    assert native.build_in_use() == "off"
