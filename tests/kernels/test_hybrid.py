"""A hybrid's loop and brain as one operator, against the plain modules in fp64."""

import gc
import weakref
from unittest.mock import patch

import pytest
import torch

from nightloop.kernels import circuit, hybrid, native
from nightloop.models.parse import parse
from tests.models.drawn import redrawn
from tests.support import MLP, SMALL_BRAIN, stack

ATTENTION = {"type": "attention", "n_heads": 2}
BODY = {"type": "mushroom_body", "sparsity": 0.2}
PENALTIES = {"firing": 2, "orthogonality": 1, "participation": 0.1}


def setting_of(attention=ATTENTION, body=BODY, loop=None, **brain):
    loop = {"brain": {"rank": 5, "chunk": 4} | brain, **(loop or {})}
    return parse(stack(attention, body, depth=2, loop=loop, **SMALL_BRAIN) | {"d_model": 32, "vocab_size": 50})


def counting_passes():
    return patch.object(hybrid.HybridPass, "forward", autospec=True, side_effect=hybrid.HybridPass.forward)


def trained_once(model, ids, autocast=False):
    auxiliary = []
    with torch.autocast("cpu", enabled=autocast):
        logits = model(ids, auxiliary=auxiliary)
    pull = torch.arange(logits.numel()).view_as(logits).sin()
    sum(auxiliary, (logits * pull).sum() / 100).backward()
    return [logits, *auxiliary, *(weight.grad for weight in model.parameters())]


def assert_near(actual, expected):
    for own, plain in zip(actual, expected, strict=True):
        assert (own - plain).norm() < 1e-3 * plain.norm() + 1e-6


@pytest.mark.parametrize("build", native.usable_builds())
@pytest.mark.parametrize(
    ("setting", "batch", "length"),
    [
        (setting_of(view="rate", **PENALTIES), 4, 37),
        (setting_of(ATTENTION | {"rope_dim": 6}, BODY | {"neuron": "rate"}, neuron="rate", sweeps=2), 1, 16),
        (setting_of(ATTENTION | {"head_dim": 48, "rope_dim": 0}, neuron="integrating", chunk=19), 7, 20),
        (setting_of(loop={"share_weights": True}, wiring="none", output_ports="real", chunk=1), 2, 5),
    ],
)
def test_logits_penalties_and_every_gradient(monkeypatch, build, setting, batch, length):
    monkeypatch.setenv("NIGHTLOOP_KERNELS", build)
    ids = torch.randint(50, (batch, length), generator=torch.manual_seed(0))
    with counting_passes() as passes:
        assert_near(trained_once(redrawn(setting).float(), ids), trained_once(redrawn(setting), ids))
    assert passes.call_count == 1


@pytest.mark.parametrize("build", native.usable_builds())
@pytest.mark.parametrize(("head_dim", "chunk", "batch", "length"), [(16, 3, 2, 41), (48, 19, 3, 530)])
def test_under_autocast_it_is_as_exact_as_the_plain_modules(monkeypatch, build, head_dim, chunk, batch, length):
    smooth_body = BODY | {"neuron": "rate", "sparsity": 1}  # rounding would change the spikes and the winners
    setting = setting_of(ATTENTION | {"head_dim": head_dim}, smooth_body, neuron="rate", chunk=chunk)
    ids = torch.randint(50, (batch, length), generator=torch.manual_seed(0))
    exact = trained_once(redrawn(setting), ids)

    def errors_with(kernels):
        monkeypatch.setenv("NIGHTLOOP_KERNELS", kernels)
        results = trained_once(redrawn(setting).float(), ids, autocast=True)
        pairs = [(own, true) for own, true in zip(results, exact, strict=True) if true.ndim]  # one number may be lucky
        return torch.stack([(own - true).norm() / true.norm() for own, true in pairs])

    with counting_passes() as passes:
        errors = errors_with(build)
    assert passes.call_count == 1
    assert (errors < 2 * errors_with("off") + 0.02).all()


@pytest.mark.parametrize("cut", [7, 8])
def test_decoding_carries_on_from_its_state(cut):
    setting = setting_of(neuron="integrating")
    model = redrawn(setting).float()
    ids = torch.randint(50, (2, 18))
    with torch.no_grad(), counting_passes() as passes:
        first, state = model.decode(ids[:, :cut])
        rest, _ = model.decode(ids[:, cut:], state)
        assert_near([torch.cat([first, rest], dim=1)], [redrawn(setting)(ids)])
    assert passes.call_count == 1


@pytest.mark.parametrize("autocast", [False, True])
def test_the_future_and_other_rows_change_no_bit_and_threads_nothing_but_rounding(autocast):
    model = redrawn(setting_of()).float()
    ids = torch.randint(50, (3, 14))
    with torch.no_grad(), torch.autocast("cpu", enabled=autocast):
        logits = model(ids)
        for cut in (3, 4, 5, 13):
            changed = ids.clone()
            changed[0, cut:] = changed[1:] = 0
            assert torch.equal(model(changed)[0, :cut], logits[0, :cut])
        torch.set_num_threads(3)
        try:
            assert_near([model(ids)], [logits])  # BLAS may round otherwise
        finally:
            torch.set_num_threads(1)


@pytest.mark.parametrize(
    "setting",
    [
        *(
            setting_of(ATTENTION | {field: True})
            for field in ("xsa", "qk_norm", "bias", "output_gate", "value_embedding")
        ),
        *(setting_of(ATTENTION | fields) for fields in ({"window": 3}, {"n_kv_heads": 1}, {"head_dim": 8})),
        *(setting_of(body=body) for body in (BODY | {"copies": 2}, BODY | {"steps": 2}, MLP)),
        *(setting_of(loop={"norm": norm}) for norm in ("post_rms_norm", "pre_layer_norm")),
        *(setting_of(loop=loop) for loop in ({"residual": "embed_mix"}, {"share": {"kv": [[1, 2]]}})),
        setting_of(normalise=False),
    ],
)
def test_what_it_does_not_compute_is_left_to_the_plain_modules(setting):
    with counting_passes() as passes:
        redrawn(setting).float()(torch.zeros(1, 5, dtype=torch.long), auxiliary=[])
    assert passes.call_count == 0


def test_a_pass_is_freed_with_its_outputs():
    passes = []

    def remember(own):
        passes.append(weakref.ref(own))
        return struct(own)

    struct = circuit.CircuitPass.struct
    gc.disable()
    try:
        with patch.object(circuit.CircuitPass, "struct", remember):
            for body in (BODY, MLP):  # through this operator, and through the circuit's own
                trained_once(redrawn(setting_of(body=body, **PENALTIES)).float(), torch.zeros(3, 9, dtype=torch.long))
        assert [own() for own in passes] == [None] * 6  # one for each way of three passes
    finally:
        gc.enable()
