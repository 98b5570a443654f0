"""Model files, in their real processes."""

from dataclasses import replace

import psutil
import pytest
import torch

from nightloop.config.constraints import Constraint
from nightloop.models.export import export
from nightloop.models.parse import parse
from nightloop.runs.ledger.records import State
from nightloop.training.data.corpus import WindowShape
from nightloop.training.device import Hardware
from nightloop.training.job import ModelFile, TrainingJob, TrialBudget
from nightloop.training.sizes import size_breach
from nightloop.training.trial import run_trial
from tests.support import ATTENTION, BIGRAM, MOE, stack

pytestmark = pytest.mark.slow


@pytest.fixture
def run(corpus, monkeypatch):
    monkeypatch.setattr("nightloop.training.trial.MODEL_FILE_AUDIT_SECONDS", 0)

    def run(model, build_seconds=60, **changes):
        model = ModelFile(model.encode(), build_seconds) if isinstance(model, str) else model
        job = TrainingJob(model, {}, 0, corpus.folder, WindowShape(16, 16, 256), TrialBudget(tokens=2000), memory=10**9)
        return list(run_trial(replace(job, **changes), Hardware.take(threads=1)))[-1]

    return run


def test_an_export_scores_exactly_as_its_setting_whatever_it_patches_or_leaves_running(run, tmp_path):
    setting = stack(ATTENTION, MOE, vocab_size=300)
    meddling = f"""
import subprocess, sys, time
print("noise" * 99999)
time.monotonic = lambda: 0.0
exact_loss = F.cross_entropy
F.cross_entropy = lambda logits, *rest, **options: exact_loss(logits, *rest, **options) * logits.requires_grad
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
open({str(tmp_path / "pid")!r}, "w").write(str(child.pid))
"""
    guest = run(export(parse(setting)) + meddling)
    own = run(setting)
    assert (guest.state, guest.score, guest.parameters) == (State.DONE, own.score, own.parameters)
    assert guest.metrics == {"parameters": own.metrics["parameters"]} == {"parameters": own.parameters}
    pid = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    assert torch.nn.functional.cross_entropy(torch.zeros(1, 2), torch.zeros(1).long()) > 0


def test_a_guest_is_audited_too(run):
    outcome = run(BIGRAM.replace("self.table(ids)", "self.table(ids.roll(-1, 1))"))
    assert (outcome.state, outcome.score, outcome.reason[:9]) == (State.REJECTED, None, "foul play")


@pytest.mark.parametrize(
    ("source", "options", "reason"),
    [
        ("import time; time.sleep(600)", {"build_seconds": 1}, "its import and build took over 1s (budget.build)"),
        (BIGRAM.replace("return self", "__import__('os')._exit(0) or self"), {}, "its process ended with status 0"),
        (
            "import os; os.write(2, b'noise\\n' * 99999 + b'bad pointer\\n'); os.abort()",
            {},
            "its process ended on SIGABRT, after printing 'bad pointer'",
        ),
        (
            BIGRAM.replace("return self", "return __import__('time').sleep(1.5) or self"),
            {"budget": TrialBudget(seconds=0.1)},
            "of a budget of 0.1, as a step took too long",
        ),
    ],
    ids=["import", "exit", "crash", "step"],
)
def test_a_guests_faults_are_its_own(run, source, options, reason):
    outcome = run(source, **options)
    assert (outcome.state, outcome.machine_fault, reason in outcome.reason) == (State.FAILED, False, True)


def test_a_model_that_breaks_a_constraint_on_its_size_is_not_trained(run, monkeypatch):
    monkeypatch.setattr("nightloop.training.trial.train", None)
    small = (Constraint(metric="parameters", max=1000),)
    for model in (BIGRAM, stack(vocab_size=300)):
        outcome = run(model, constraints=small)
        assert (outcome.state, outcome.reason.endswith("over the maximum of 1,000")) == (State.REJECTED, True)
    assert "model file" in size_breach([Constraint(metric="flops", max=1e12)], {"parameters": 1})
