import math
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from nightloop.config.recipe import Recipe
from nightloop.models.anchors import ANCHORS
from nightloop.models.canonical import canonical
from nightloop.models.compiler import build
from nightloop.models.files import load
from nightloop.models.parse import parse
from nightloop.runs.ledger.records import State
from nightloop.training import device as hardware
from nightloop.training import trainer, trial
from nightloop.training.data.baselines import count_baselines
from nightloop.training.data.corpus import WindowShape
from nightloop.training.device import Hardware
from nightloop.training.job import TrainingJob, TrialBudget
from nightloop.training.learner import LocalLearner
from nightloop.training.muon import QUICK, THOROUGH, Muon
from nightloop.training.optimizer import AdamW, make_optimizers
from tests.support import ATTENTION, MLP, graph_file, stack

pytestmark = pytest.mark.slow

CPU = Hardware(torch.device("cpu"), torch.float32)
WINDOW_SHAPE = WindowShape(16, 16, 512)


@pytest.fixture
def job(corpus):
    return TrainingJob(
        stack(vocab_size=300), {}, 0, corpus.folder, WINDOW_SHAPE, TrialBudget(tokens=3000), memory=10**9
    )


def run(job, on=CPU):
    *progress, outcome = trial.run_trial(job, on)
    return [event.point for event in progress if event.point], outcome


@pytest.mark.parametrize("name", ANCHORS)
def test_every_anchor_beats_the_unigram_baseline_in_this_machines_precision(job, corpus, name):
    setting = canonical(load(ANCHORS[name].path, vocab_size=300))
    _, outcome = run(
        replace(job, model=setting, budget=TrialBudget(tokens=2000), graph=graph_file()), Hardware.take(threads=1)
    )
    assert outcome.reason is None
    assert outcome.score < count_baselines(corpus, WINDOW_SHAPE)["unigram"]


@pytest.mark.parametrize("kind", ["muon", "adamw"])
def test_a_token_budget_is_kept_and_repeats_exactly(job, kind):
    job = replace(job, params={"train.optimizer": kind})
    curve, outcome = run(job)
    assert 3000 - 2 * 31 < curve[-1].tokens <= 3000
    assert curve[-1].loss < curve[0].loss
    assert run(job)[1] == outcome
    assert run(replace(job, seed=1))[1].score != outcome.score


@pytest.mark.parametrize("budget", [TrialBudget(seconds=100), TrialBudget(tokens=100 * 62)])
def test_the_schedule_is_laid_over_the_budget(corpus, budget):
    model, recipe, rates = build(parse(stack(vocab_size=300))), Recipe(batch=2, warmup=0.1, cooldown=0.5), []
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    optimizer.register_step_post_hook(lambda *_: rates.append(optimizer.param_groups[0]["lr"] / 1e-3))
    *_, last = trainer.train(
        LocalLearner(model, [optimizer], CPU, 300),
        corpus.tokens("train"),
        WINDOW_SHAPE,
        recipe,
        budget,
        trainer.Cursor.at(0),
        clock=lambda: len(rates),  # a second a step
    )
    assert (last.tokens, last.seconds) == (6200, 100)
    assert rates[1:] == pytest.approx([min((step + 0.5) / 10, 1, (99.5 - step) / 50) for step in range(1, 100)])


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
@pytest.mark.parametrize("rate", [1e3, 1e5, 1e6, 1e7, 1e12, 1e30])
def test_divergence_is_a_failure_without_a_score(job, optimizer, rate):
    _, outcome = run(replace(job, params={"train.optimizer": optimizer, "train.lr": rate, "train.embedding_lr": rate}))
    assert (outcome.state, outcome.score) == (State.FAILED, None)
    assert outcome.reason.startswith("diverged")


def test_a_model_that_overflows_into_a_uniform_guess_has_diverged(job, monkeypatch):
    def overflowing(setting, graph):
        model = build(setting)
        torch.nn.init.normal_(model.loops[0].sublayers[-1].branch.down.weight, std=1e19)
        return model

    monkeypatch.setattr(trial, "build", overflowing)
    curve, outcome = run(job)
    assert curve[-1].loss == pytest.approx(math.log(300))
    assert outcome.reason.startswith("diverged")


@pytest.mark.parametrize("width", [16, 128, 1024])
def test_a_single_step_is_too_little_to_learn_from_but_no_divergence(job, width):
    job = replace(job, model=stack(depth=1, d_model=width, vocab_size=300), budget=TrialBudget(tokens=1))
    assert run(job)[1].state is State.DONE


def test_a_starved_trial_is_given_up_while_it_may_be_rerun_and_else_scored_with_a_remark(job, monkeypatch):
    monkeypatch.setattr(LocalLearner, "cpu_seconds", lambda self: 0.0)
    monkeypatch.setattr("nightloop.training.disturbance.LEAST_SECONDS", 0.1)
    job = replace(job, budget=TrialBudget(seconds=1))
    (_, early), (_, last) = run(replace(job, may_retry=True)), run(job)
    assert (early.machine_fault, early.score, last.state) == (True, None, State.DONE)
    assert early.reason[:14] == last.reason[:14] == "starved of CPU"


def test_too_large_a_model_is_refused_before_it_is_built(job, monkeypatch):
    monkeypatch.setattr(trial, "build", lambda setting, graph: pytest.fail("it was built"))
    _, outcome = run(replace(job, model=stack(depth=64, d_model=65536, vocab_size=300)))
    assert outcome.state is State.REJECTED
    assert outcome.reason.startswith("too large: training needs about")
    assert run(replace(job, params={"train.batch": 65536}))[1].state is State.REJECTED


def test_a_failed_allocation_is_out_of_memory(job, monkeypatch):
    monkeypatch.setattr(trial, "build", lambda setting, graph: torch.empty(2**50))
    _, outcome = run(job)
    assert outcome.state is State.FAILED
    assert outcome.reason.startswith("out of memory")


def test_muon_is_torchs_but_for_the_polynomials():
    """With enough rounds of one that converges, both give the exact polar factor."""
    converging = (15 / 8, -10 / 8, 3 / 8)
    torch.manual_seed(0)
    ours = [torch.randn(shape) for shape in [(16, 48), (48, 16), (16, 16), (16, 16)]]
    theirs, before = [matrix.clone() for matrix in ours], [matrix.clone() for matrix in ours]
    settings = {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.1}
    optimizers = [
        Muon(ours, **settings, precision=torch.float32, rounds=[converging] * 14),
        torch.optim.Muon(theirs, **settings, adjust_lr_fn="match_rms_adamw", ns_coefficients=converging, ns_steps=16),
    ]
    for _ in range(5):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for own in optimizers:
            own.step()
    for one, other, start in zip(ours, theirs, before, strict=True):
        assert (one - other).norm() < 0.05 * (other - start).norm()  # torch's iterates in bf16


@pytest.mark.parametrize("kernels", ["", "off"])
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rounds", "least"), [(QUICK, -1.25), (THOROUGH, -2.3)])
def test_muons_step_against_the_singular_value_decomposition(monkeypatch, kernels, precision, rounds, least):
    def step_for(gradient):
        (weight := torch.zeros_like(gradient)).grad = gradient
        Muon([weight], lr=5 / 48**0.5, momentum=0, weight_decay=0, precision=precision, rounds=rounds).step()
        return -weight

    monkeypatch.setenv("NIGHTLOOP_KERNELS", kernels)
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(32, 48), full_matrices=False)
    stretched = (left.T @ step_for(left * torch.logspace(0, least, 32) @ right) @ right.T).diagonal()
    assert 0.65 < stretched.min() < stretched.max() < 1.35
    for scale in [0, *torch.logspace(-30, 10, 81)]:  # the squares of small ones underflow
        for gradient in (left @ right, left[:, :1] @ right[:1], torch.eye(32, 48)[:, :1] * torch.eye(32, 48)):
            assert torch.linalg.matrix_norm(step_for(scale * gradient), 2) < 1.5


def test_adamw_is_torchs():
    outcomes = []
    for make in (lambda groups: AdamW(groups, 0.7, 0.99), lambda groups: torch.optim.AdamW(groups, betas=(0.7, 0.99))):
        torch.manual_seed(0)
        weights = [torch.randn(5, 7), torch.randn(()), torch.randn(9).double()]
        own = make(
            [
                {"params": weights[:1], "lr": 0.1, "weight_decay": 0.5},
                {"params": weights[1:], "lr": 0.3, "weight_decay": 0.0},
            ]
        )
        for step in range(6):
            for place, weight in enumerate(weights):
                weight.grad = None if step == place else torch.randn_like(weight)
            own.step()
        outcomes.append(weights)
    torch.testing.assert_close(*outcomes)


def test_a_trial_never_loads_torchs_compiler():
    program = "import sys, nightloop.training.warmup as p; p.warm_up(p.Hardware.take(1)); print(*sys.modules)"
    assert {"torch", "torch._dynamo"} & set(
        subprocess.check_output([sys.executable, "-c", program], text=True).split()
    ) == {"torch"}


def test_each_parameter_has_one_optimizer_and_tables_are_not_orthogonalised():
    model = build(parse(stack(ATTENTION, MLP, loop={"share_weights": True}, head={"tie_embedding": False})))
    muon, adamw = (
        [p for g in o.param_groups for p in g["params"]] for o in make_optimizers(model, Recipe(), None, 1024)
    )
    assert sorted(map(id, muon + adamw)) == sorted(map(id, model.parameters()))
    assert sorted(tuple(matrix.shape) for matrix in muon) == [(16, 16)] * 4 + [(16, 32), (32, 16)]


@pytest.mark.parametrize(
    ("flags", "precision"),
    [
        ("avx2 avx512f", torch.float32),
        ("avx512_bf16", torch.bfloat16),
        ("amx_bf16", torch.bfloat16),
        ("", torch.float32),
    ],
)
def test_bf16_only_where_the_processor_has_it(monkeypatch, flags, precision):
    monkeypatch.setattr(hardware, "cpu_info", lambda: {"flags": flags})
    assert Hardware.take(threads=1).precision == precision
