"""`pytest tests/gpu`: what only a GPU can show. It needs neither Ray nor MLflow."""

from dataclasses import replace

import pytest
import torch

from nightloop.models.anchors import ANCHORS
from nightloop.models.canonical import canonical
from nightloop.models.compiler import build
from nightloop.models.files import load
from nightloop.runs.recipe import Recipe
from nightloop.training.data.baselines import count_baselines
from nightloop.training.data.corpus import Protocol
from nightloop.training.hardware import Hardware
from nightloop.training.job import Job, TrialBudget
from nightloop.training.learner import LocalLearner
from nightloop.training.optimizer import make_optimizers
from nightloop.training.replay import EAGER_STEPS
from nightloop.training.trial import run_trial
from tests.models.drawn import redrawn
from tests.support import graph_file, graph_for

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")
PROTOCOL = Protocol(16, 16, 512)


@pytest.fixture
def gpu():
    return Hardware.take(threads=1, gpu=0)


def learner_of(model, hardware):
    model.to(hardware.device)
    return LocalLearner(model, make_optimizers(model, Recipe(lr=1e-3), hardware.precision, 1024), hardware, 1024)


def losses(learner, steps=EAGER_STEPS + 4):
    batches = torch.randint(1024, (steps, 2, 48), generator=torch.Generator().manual_seed(0))
    return [learner.step(windows, 24, rate=1 / step).item() for step, windows in enumerate(batches, 1)]


@pytest.mark.parametrize("name", ANCHORS)
def test_logits_are_the_cpus(name, gpu):
    model, ids = redrawn(load(ANCHORS[name].path), std=0.03), torch.randint(1024, (2, 150))
    expected = model(ids, last=70)
    actual = model.float().to(gpu.device)(ids.to(gpu.device), last=70).cpu()
    assert ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 1e-3


@pytest.mark.parametrize("name", ANCHORS)
def test_a_replayed_step_is_an_eager_one(name, gpu):
    curves, exact, setting = [], replace(gpu, precision=torch.float32), load(ANCHORS[name].path)
    for replayed in (False, True):
        torch.manual_seed(0)
        learner = learner_of(build(setting, graph_for(setting)), exact)
        learner.replay = learner.replay if replayed else None
        curves.append(losses(learner))
    assert curves[1] == pytest.approx(curves[0], rel=5e-3)
    assert learner.replay.graph or setting.wired


def test_a_model_that_waits_for_the_gpu_trains_without_a_graph(gpu):
    class Curious(torch.nn.Embedding):
        def forward(self, ids):
            return super().forward(ids) * (1 + ids.max().item() % 2)

    assert losses(learner := learner_of(Curious(1024, 1024), gpu))[-1] > 0
    assert learner.replay.graph is None


@pytest.mark.parametrize("name", ANCHORS)
def test_a_whole_trial_passes_its_audits(name, gpu, corpus):
    setting = canonical(load(ANCHORS[name].path, vocab_size=300))
    job = Job(setting, {}, 0, corpus.folder, PROTOCOL, TrialBudget(tokens=2000), 10**10, graph=graph_file())
    *_, outcome = run_trial(job, gpu)
    assert outcome.reason is None
    assert outcome.score < count_baselines(corpus, PROTOCOL)["unigram"]


def test_a_time_budget_is_kept(gpu, corpus):
    setting = canonical(load(ANCHORS["llama"].path, vocab_size=300))
    *progress, _ = run_trial(Job(setting, {}, 0, corpus.folder, PROTOCOL, TrialBudget(seconds=3), 10**10), gpu)
    assert [event.point for event in progress if event.point][-1].seconds == pytest.approx(3, abs=0.3)
