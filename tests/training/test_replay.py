"""What can be known of the GPU path without a GPU."""

import random
import subprocess
import sys

import pytest
import torch

from nightloop.models.anchors import ANCHORS
from nightloop.models.compiler import build
from nightloop.models.files import load
from nightloop.training.replay import python_state
from tests.support import graph_for


def is_repeatable(model, **options):
    ids = torch.zeros(1, 20, dtype=torch.long)
    model(ids, **options)
    before = python_state(model)
    model(ids, **options)
    return python_state(model) == before


@pytest.mark.parametrize("name", ANCHORS)
def test_no_anchor_keeps_state_in_python(name):
    setting = load(ANCHORS[name].path)
    assert is_repeatable(build(setting, graph_for(setting)), auxiliary=[])


@pytest.mark.parametrize(
    "habit",
    [
        lambda model: setattr(model, "steps", getattr(model, "steps", 0) + 1),
        lambda model: setattr(type(model), "warmth", getattr(model, "warmth", 1.0) * 0.9),
        lambda model: vars(model).setdefault("seen", []).append(1),
        lambda model: setattr(model, "mean", 0.9 * model.mean),
        lambda model: random.random(),
        lambda model: torch.rand(()),
    ],
)
def test_a_model_that_does_is_noticed(habit):
    class Model(torch.nn.Module):
        def forward(self, ids):
            habit(self)

    (model := Model()).register_buffer("mean", torch.ones(()))
    assert not is_repeatable(model)


def test_the_gpu_tests_and_benchmark_need_no_ray_or_mlflow():
    program = """import sys
sys.modules.update(ray=None, mlflow=None)
import pytest, benchmarks.speed.gpu
sys.exit(pytest.main(["tests/gpu", "--collect-only", "-q", "-p", "no:cacheprovider"]))"""
    assert b"test_a_whole_trial" in subprocess.check_output([sys.executable, "-c", program])
