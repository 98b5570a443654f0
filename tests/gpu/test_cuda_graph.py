"""A replayed step must be an ordinary one, or there must be no graph."""

from dataclasses import replace
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from torch import nn

from nightloop.config.recipe import Recipe
from nightloop.models.anchors import ANCHORS
from nightloop.models.compiler import build
from nightloop.models.files import load
from nightloop.models.parse import parse
from nightloop.training.cuda_graph import EAGER_STEPS
from nightloop.training.device import Hardware
from nightloop.training.learner import LocalLearner
from tests.models.drawn import documents
from tests.support import graph_for

RATES = [1, 0.5] * EAGER_STEPS + [3, 0, 0.2, 2]


def train(make_model, hardware, graphed, vocab_size=1024, lengths=(48,), **recipe):
    """The learner, its losses, and how far each weight has moved."""
    torch.manual_seed(0)
    model = make_model().to(hardware.device)
    start = nn.utils.parameters_to_vector(model.parameters()).detach()
    recipe = Recipe(lr=1e-3, embedding_lr=1e-3, weight_decay=0.1, **recipe)
    learner = LocalLearner.following(recipe, model, hardware, vocab_size)
    if not graphed:
        learner.graphed = None
    generator = torch.Generator().manual_seed(0)
    losses = []
    for length, rate in product(lengths, RATES):
        learner.step(torch.randint(vocab_size, (3, length), generator=generator), length // 2, rate)
        losses.append(learner.mean_loss())
    return learner, losses, nn.utils.parameters_to_vector(model.parameters()).detach() - start


def why_eager(make_model, gpu, **options):
    """Once it has been shown to train as it does with no graph in sight."""
    exact = replace(gpu, precision=torch.float32)
    _, expected_losses, expected_moves = train(make_model, exact, graphed=False, **options)
    learner, losses, moves = train(make_model, exact, graphed=True, **options)
    assert losses == pytest.approx(expected_losses, rel=5e-3)
    assert (moves - expected_moves).norm() < 0.1 * expected_moves.norm()
    assert bool(learner.graphed.graph) != bool(learner.graphed.why_eager)
    return learner.graphed.why_eager


@pytest.mark.parametrize("name", ANCHORS)
def test_every_anchor_is_captured(name, gpu):
    setting = load(ANCHORS[name].path)
    assert why_eager(lambda: build(setting, graph_for(setting)), gpu) is None


def test_so_is_adamw_on_the_matrices(gpu):
    assert why_eager(lambda: build(load(ANCHORS["llama"].path)), gpu, optimizer="adamw") is None


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_so_is_cautious_decay(optimizer, gpu):
    assert why_eager(lambda: build(load(ANCHORS["llama"].path)), gpu, optimizer=optimizer, decay="cautious") is None


@pytest.mark.parametrize("name", ["llama", "deepseek-v4"])
def test_so_is_each_length_of_growing_windows(name, gpu):
    assert why_eager(lambda: build(load(ANCHORS[name].path)), gpu, lengths=(4, 48, 160)) is None


def test_so_are_the_regularisers(gpu):
    learner, losses, _ = train(lambda: build(load(ANCHORS["llama"].path)), gpu, True, dropout=0.3, table_decay=1)
    assert torch.tensor(losses).isfinite().all()
    assert learner.graphed.why_eager is None


@settings(max_examples=30)
@given(documents())
def test_so_is_a_random_setting_in_the_gpus_own_precision(document):
    setting = parse(document)
    gpu = Hardware.take(threads=1, gpu=0)
    learner, losses, _ = train(lambda: build(setting, graph_for(setting)), gpu, True, setting.root["vocab_size"])
    torch.set_flush_denormal(False)
    assert torch.tensor(losses).isfinite().all()
    assert learner.graphed.why_eager is None


class Table(nn.Embedding):
    def __init__(self):
        super().__init__(1024, 1024)
        self.register_buffer("scale", torch.ones(()))

    def forward(self, ids):
        return super().forward(ids) * self.scale


class Curious(Table):
    def forward(self, ids):
        return super().forward(ids) * (1 + ids.max().item() % 2)


class Counting(Table):
    def __init__(self):
        super().__init__()
        self.notes = {"steps": 1}

    def forward(self, ids):
        return super().forward(ids) * self.notes["steps"]

    def after_step(self):
        self.notes["steps"] += 1


class Rebinding(Table):
    def after_step(self):
        self.scale = self.scale + 1


class InPlace(Table):
    def after_step(self):
        self.scale += 1


class Uncapturable(Table):
    def forward(self, ids):
        dropped = nn.functional.dropout(super().forward(ids), 0.1)
        torch.cuda.current_stream().query()
        return dropped


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (Curious, "it reads a value back from the GPU"),
        (Counting, "it keeps state in Python"),
        (Rebinding, "it keeps state in Python"),
        (InPlace, None),
        (Uncapturable, "one of its operators cannot be captured"),
    ],
)
def test_what_a_graph_would_freeze_goes_without_one(model, reason, gpu):
    assert why_eager(model, gpu) == reason


def test_a_trial_leaves_no_memory_behind_for_the_next(gpu):
    reserved = []
    for _ in range(4):
        train(InPlace, gpu, graphed=True)
        torch.cuda.empty_cache()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[1]
