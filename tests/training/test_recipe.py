"""Learning every position, growing windows, and cautious decay."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nightloop.config.recipe import Recipe
from nightloop.models.anchors import ANCHORS
from nightloop.models.compiler import build
from nightloop.models.files import load
from nightloop.training.data.corpus import WindowShape
from nightloop.training.device import Hardware
from nightloop.training.job import TrialBudget
from nightloop.training.learner import LocalLearner
from nightloop.training.optimizer import make_optimizers
from nightloop.training.trainer import Cursor, train
from tests.support import graph_for

CPU = Hardware(torch.device("cpu"), torch.float32)


class Recorder:
    def __init__(self):
        self.steps = []

    def step(self, windows, output, rate):
        assert (windows.diff() == 1).all()
        self.steps.append((len(windows), windows.shape[1] - 1, output))

    def mean_loss(self):
        return 0.0


def steps_of(recipe, tokens, prefix=256, output=256):
    """Each step's windows, inputs and learned tokens, on a text that is one window long."""
    recorder = Recorder()
    shape = WindowShape(prefix, output, 0)
    *_, last = train(recorder, np.arange(shape.window), shape, recipe, TrialBudget(tokens=tokens), Cursor.at(0))
    assert last.tokens == sum(windows * inputs for windows, inputs, _ in recorder.steps)
    return recorder.steps


def test_the_q_protocol_learns_the_output_of_whole_windows():
    assert steps_of(Recipe(), 10_220) == [(2, 511, 256)] * 10


def test_windows_double_in_equal_stages():
    steps = steps_of(Recipe(positions="all", growth=0.8, batch=1), 5110)
    assert steps[::2] == [(16, 31, 31), (8, 63, 63), (4, 127, 127), (2, 255, 255), (1, 511, 511)]
    assert steps[1::2] == steps[::2]


@given(
    st.integers(1, 70),
    st.integers(1, 70),
    st.builds(
        Recipe,
        positions=st.sampled_from(["output", "all"]),
        growth=st.floats(0, 1),
        first_window=st.integers(1, 200),
        batch=st.integers(1, 3),
    ),
)
def test_any_growth_keeps_the_budget_and_has_few_shapes(prefix, output, recipe):
    whole_step = recipe.batch * (prefix + output - 1)
    steps = steps_of(recipe, 20 * whole_step, prefix, output)
    assert 19 * whole_step < sum(windows * inputs for windows, inputs, _ in steps) <= 20 * whole_step
    assert all(1 <= learned <= inputs for _, inputs, learned in steps)
    assert steps == sorted(steps, key=lambda step: step[1])
    assert len(set(steps)) <= 8


@pytest.mark.parametrize("name", ANCHORS)
def test_every_anchor_learns_from_windows_of_any_length(name):
    setting = load(ANCHORS[name].path, vocab_size=300)
    model = build(setting, graph_for(setting))
    learner = LocalLearner(model, make_optimizers(model, Recipe(), torch.float32, 300), CPU, 300)
    for inputs in (1, 15):
        learner.step(torch.randint(300, (2, inputs + 1)), inputs, rate=0.1)
    assert 0 < learner.mean_loss() < 20


@pytest.mark.parametrize(("optimizer", "kernels"), [("muon", ""), ("muon", "off"), ("adamw", "")])
def test_cautious_decay_spares_the_weights_that_a_step_makes_larger(monkeypatch, optimizer, kernels):
    monkeypatch.setenv("NIGHTLOOP_KERNELS", kernels)

    def stepped(**decay):
        torch.manual_seed(0)
        layer = torch.nn.Linear(24, 40, bias=False)
        before = layer.weight.detach().clone()
        layer.weight.grad = torch.randn(40, 24)
        for each in make_optimizers(layer, Recipe(optimizer=optimizer, lr=1e-4, **decay), torch.float32, 300):
            each.step()
        return before, layer.weight.detach()

    before, undecayed = stepped()
    _, plain = stepped(weight_decay=1000)
    _, cautious = stepped(weight_decay=1000, decay="cautious")
    grows = (undecayed - before) * before > 0
    assert 0.4 < grows.float().mean() < 0.6
    torch.testing.assert_close(cautious, torch.where(grows, undecayed, plain), atol=2e-4, rtol=0)
