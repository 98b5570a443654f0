"""Which windows a recipe learns from, and its regularisers."""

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
from nightloop.training.python_state import python_state
from nightloop.training.trainer import Cursor, train
from nightloop.training.windows import ShuffledText, step_shapes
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
        order=st.sampled_from(["random", "shuffled"]),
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
    learner = LocalLearner.following(Recipe(dropout=0.1, table_decay=0.1), model, CPU, 300)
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


@given(st.integers(1, 12), st.integers(0, 63), st.integers(0, 3), st.integers(0, 2**63 - 1))
def test_a_shuffled_pass_reads_all_but_the_ends_of_the_text_once(eighths, rest, stage, seed):
    shapes = step_shapes(WindowShape(1, 64, 0), Recipe(batch=1, growth=0.5, first_window=8))
    shape = shapes[stage]
    blocks = 8 * eighths
    text = ShuffledText(64 * blocks + rest + 1, shapes[-1], seed)
    for first_step in (0, blocks):
        reads = np.zeros(64 * blocks + rest, int)
        for step in range(first_step, first_step + blocks):
            for start in text.starts(step, shape):
                reads[start + np.arange(shape.inputs)] += 1
        assert (reads[64:-128] == 1).all()


def test_dropout_acts_only_in_training_and_keeps_no_state_that_a_cuda_graph_would_freeze():
    model = torch.nn.Sequential(torch.nn.Embedding(300, 300), torch.nn.Linear(300, 300, bias=False))
    torch.nn.init.eye_(model[1].weight)
    learner = LocalLearner.following(Recipe(dropout=0.25), model, CPU, 300)
    ids = torch.arange(300)[None]
    state = python_state(model)
    with torch.random.fork_rng([]):  # on a GPU it draws from the card's generator, which a graph advances
        assert (model(ids) == 0).float().mean() == pytest.approx(1 - 0.75**2, abs=0.01)
    assert python_state(model) == state
    assert torch.equal(learner.logits(ids, 300)[0], model[0].weight)


@pytest.mark.parametrize(("tied", "expected"), [(False, [0.5, 1, 1, 0.5, 1]), (True, [0.9, 1, 1, 1])])
def test_table_decay_shrinks_the_embedding_and_the_head_alone(tied, expected):
    model = torch.nn.Sequential(torch.nn.Embedding(300, 8), torch.nn.Linear(8, 8), torch.nn.Linear(8, 300))
    if tied:
        model[2].weight = model[0].weight
    for weight in model.parameters():
        torch.nn.init.ones_(weight)
        weight.grad = torch.zeros_like(weight)
    for optimizer in make_optimizers(model, Recipe(embedding_lr=0.1, table_decay=5), torch.float32, 300):
        optimizer.step()
    assert [weight.mean().item() for weight in model.parameters()] == pytest.approx(expected)
