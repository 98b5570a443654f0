"""The command, with the real engine and ledgers, around a worker whose scores come from a formula."""

import json
import math
import random
import re
import shutil
from contextlib import nullcontext
from decimal import Decimal

import pytest
import scipy.stats

from nightloop.connectome.graph import write_graph
from nightloop.connectome.synthetic import synthetic
from nightloop.errors import InputError, NightloopError
from nightloop.models.compiler import build
from nightloop.models.parse import parse
from nightloop.orchestrator.engine import session
from nightloop.orchestrator.engine.upkeep import Upkeep
from nightloop.runs.ledger.records import State
from nightloop.runs.views.comparisons import SETUP_FILE, format_bound, read_comparisons
from nightloop.runs.workspace import Workspace
from nightloop.tasks.opening import settled
from nightloop.training.device import Hardware
from nightloop.training.job import Outcome
from nightloop.training.trial import run_trial
from nightloop.units import compact
from tests.fake_search import FormulaPool, FormulaWorker, KilledError, in_process, search
from tests.support import make_project, make_workspace, stack

RATES = {"train.lr": {"low": 1e-3, "high": 0.1, "log": True}}
MODELS = ("tiny.json", "wide.json")
WIRED = {"forward": [{"connectome": {"neuron": "rate", "rank": 8}}, {"lm_head": {}}], "d_model": 8}


def wide_wants_a_higher_rate(job):
    """`wide` is the better model, but not at the rate that both start with."""
    best_rate, floor = (0.03, 1.9) if job.model["d_model"] == 64 else (0.01, 2.0)
    noise = random.Random(repr((job.model, job.seed))).gauss(0, 0.005)
    return Outcome(State.DONE, score=floor + 0.2 * math.log(job.params["train.lr"] / best_rate) ** 2 + noise)


class Machine:
    """Takes the place of Ray. It keeps the jobs that it has run, and kills the engine after `turns`."""

    def __init__(self):
        self.formula = wide_wants_a_higher_rate
        self.turns = 10_000
        self.jobs = []

    def open_pool(self, workspace):
        return nullcontext(FormulaPool([FormulaWorker(self._run, "abacus")], self.turns))

    def _run(self, job):
        self.jobs.append(job)
        return self.formula(job)


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(session, "open_pool", machine.open_pool)
    monkeypatch.setattr(Upkeep, "tend", lambda self, workers: None)  # MLflow takes seconds to start
    monkeypatch.setattr(Upkeep, "catch_mlflow_up", lambda self, patience: None)
    return machine


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "wide.json").write_text(json.dumps(stack(depth=1, d_model=64)))
    return make_workspace(tmp_path, space=RATES)


@pytest.fixture
def compare(cli, machine):
    return lambda folder, *arguments: json.loads(cli(folder, "compare", *arguments, "--json"))


def test_each_arm_has_its_size_its_recipe_and_its_scores(folder, compare, machine, cli):
    _, wide = compare(folder, *MODELS, "--seeds", 3)["entries"]
    jobs = [job for job in machine.jobs if job.model["d_model"] == 64]
    assert wide["scores"] == {str(job.seed): machine.formula(job).score for job in jobs}
    assert wide["params"] == jobs[0].params
    assert wide["parameters"] == sum(weights.numel() for weights in build(parse(jobs[0].model)).parameters())
    assert wide["flops"] == pytest.approx(2 * wide["parameters"], rel=0.2)  # a multiply and an add for each weight

    printed = cli(folder, "compare", *MODELS, "--seeds", 3)
    assert re.search(rf"wide .* {compact(wide['parameters'])} +{compact(wide['flops'])}\n", printed)
    assert re.search(r"wide +3 .* worse\n", printed)
    assert "lr 0.01," in printed


def test_tuning_reverses_a_verdict_that_was_owed_to_the_recipe(folder, compare, machine, cli):
    assert compare(folder, *MODELS)["entries"][1]["verdict"] == "worse"
    machine.jobs.clear()
    tiny, wide = compare(folder, *MODELS, "--tune", 6, "--test")["entries"]
    assert wide["verdict"] == "better"

    tuning, compared = machine.jobs[:12], machine.jobs[12:]
    assert sorted(job.model["d_model"] for job in tuning) == [32] * 6 + [64] * 6
    assert {job.split for job in tuning} == {"validation"}
    assert {job.split for job in compared} == {"test"}
    assert {job.seed for job in tuning}.isdisjoint(job.seed for job in compared)
    assert {job.params["train.lr"] for job in compared} == {tiny["params"]["train.lr"], wide["params"]["train.lr"]}
    printed = cli(folder, "compare", *MODELS, "--tune", 6, "--test")
    assert re.search(rf"wide .* lr {wide['params']['train.lr']}\n", printed)
    assert len(machine.jobs) == 12 + 10


def test_a_tuning_that_is_killed_or_extended_ends_as_an_unbroken_one(folder, compare, machine, tmp_path_factory):
    other = shutil.copytree(folder, tmp_path_factory.mktemp("other"), dirs_exist_ok=True)
    unbroken = compare(other, *MODELS, "--tune", 5, "--seeds", 2)
    shorter = compare(folder, *MODELS, "--tune", 2, "--seeds", 2)
    machine.jobs.clear()
    machine.turns = 3
    with pytest.raises(KilledError):
        compare(folder, *MODELS, "--tune", 5, "--seeds", 2)
    machine.turns = 10_000
    assert compare(folder, *MODELS, "--tune", 5, "--seeds", 2) == unbroken
    assert len(machine.jobs) == 2 * 3 + 2 * 2
    assert compare(folder, *MODELS, "--tune", 2, "--seeds", 2) == shorter


def test_a_tuning_that_the_machine_spoils_is_an_error_and_is_carried_on(folder, compare, machine):
    machine.formula = lambda job: Outcome(State.FAILED, reason="the worker died", machine_fault=True)
    with pytest.raises(NightloopError, match=r"tuning is not complete: .*the worker died"):
        compare(folder, *MODELS, "--tune", 2)
    machine.formula = wide_wants_a_higher_rate
    assert compare(folder, *MODELS, "--tune", 2)["tuning"] == {"trials": 2, "over": ["train.lr"]}


def test_two_versions_of_a_script_are_tuned_towards_a_higher_score(tmp_path, compare, machine, cli):
    space = {"x": {"low": 0.0, "high": 1.0}}
    make_project(tmp_path, "print('loss', -(x - 0.5) ** 2)", task={"direction": "maximize"}, space=space)
    search(tmp_path, trials=1, formula=in_process)
    (tmp_path / "train.py").write_text("print('loss', 0.05 - (x - 0.9) ** 2)")
    submitted = json.loads(cli(tmp_path, "submit", "--json"))["candidate"]
    machine.formula = in_process
    old, new = compare(tmp_path, "train", submitted, "--tune", 8, "--seeds", 2)["entries"]
    assert (old["params"]["x"], new["params"]["x"]) == pytest.approx((0.5, 0.9), abs=0.1)
    assert (new["verdict"], new["flops"]) == ("better", None)


def test_a_null_is_stated_as_a_bound(folder, compare, machine):
    machine.formula = lambda job: Outcome(State.DONE, score=random.Random(repr((job.model, job.seed))).gauss(2, 0.01))
    found = compare(folder, *MODELS)
    tiny, wide = found["entries"]
    low, high = scipy.stats.ttest_rel(
        list(wide["scores"].values()), list(tiny["scores"].values())
    ).confidence_interval()
    assert (wide["largest_gain"], wide["largest_loss"]) == pytest.approx((-low, high))
    gain, loss = format_bound(-low), format_bound(high)
    assert found["conclusions"] == [
        f"wide against tiny: any gain is under {gain} bits/byte, and any loss under {loss}."
    ]


def test_a_bound_is_rounded_up_and_never_by_much():
    assert [format_bound(bound) for bound in (0.00991, 0.0101, 0.25, 1201.0)] == ["0.01", "0.011", "0.25", "1300"]
    rng = random.Random(0)
    for bound in (10 ** rng.uniform(-9, 6) for _ in range(500)):
        assert bound <= Decimal(format_bound(bound)) <= 1.1 * bound


@pytest.fixture
def wired(tmp_path):
    (tmp_path / "wiring").mkdir()
    for name, neurons, seed in (("small", 200, 0), ("twin", 200, 1), ("large", 300, 0)):
        write_graph(synthetic(neurons, edges=1500, seed=seed), tmp_path / "wiring" / f"{name}.graph")
    (tmp_path / "fly.json").write_text(json.dumps(WIRED))
    return make_workspace(tmp_path, task={"wiring": "small", "start": ["fly.json"]}, space=RATES)


def really_train(job):
    return list(run_trial(job, Hardware.take(threads=1, gpu=None)))[-1]


def test_the_test_split_gives_another_score(folder, compare, machine):
    machine.formula = really_train
    arguments = ("--seeds", 2, "--tokens", 200)
    on_validation = compare(folder, *MODELS, *arguments)["entries"][0]
    held_out = compare(folder, "tiny.json", *arguments, "--test")
    assert held_out["split"] == "test"
    assert 0 < abs(held_out["entries"][0]["score"] - on_validation["score"]) < 0.3


def test_each_arm_trains_on_its_own_graph(wired, compare, machine):
    machine.formula = really_train
    arms = ("fly.json", "fly.json@twin", "fly.json@wiring/large.graph")
    small, twin, large = compare(wired, *arms, "--seeds", 2, "--tokens", 200)["entries"]
    sizes = {job.graph.stem: parse(job.model).root["neurons"] for job in machine.jobs}
    assert sizes == {"small": 200, "twin": 200, "large": 300}
    assert [entry["name"] for entry in (small, twin, large)] == ["fly", "fly@twin", "fly@large"]
    assert small["parameters"] == twin["parameters"] < large["parameters"]
    assert len({entry["score"] for entry in (small, twin, large)} - {None}) == 3


def test_a_graph_counts_by_its_content(wired, compare, machine):
    search(wired, trials=1)
    first, second = compare(wired, "champion", "champion@small", "--seeds", 2)["entries"]
    assert first["candidate"] == second["candidate"]

    arguments = ("champion", "champion@large", "--seeds", 2, "--tune", 2)
    before = compare(wired, *arguments)["entries"][1]
    assert {parse(job.model).root["neurons"] for job in machine.jobs if job.graph.stem == "large"} == {300}
    write_graph(synthetic(300, edges=1500, seed=2), wired / "wiring" / "large.graph")
    assert compare(wired, *arguments)["entries"][1]["candidate"] != before["candidate"]


def test_a_file_may_have_an_at_sign_in_its_name(folder, compare):
    (folder / "wide.json").rename(folder / "wide@64.json")
    assert compare(folder, "tiny.json", "wide@64.json", "--seeds", 2)["entries"][1]["name"] == "wide@64"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fly.json@absent"], "fly.json@absent: there is no graph absent"),
        (["fly.json@"], "lacks a model or a graph"),
        (["tiny.json@twin"], "tiny runs on no connectome"),
        (["fly.json@broken"], "not a whole graph file"),
        (["fly.json@small", "--tune", 2], "tuning would make them the same"),
    ],
)
def test_a_senseless_arm_is_refused_before_any_trial(wired, compare, machine, arguments, message):
    (wired / "wiring" / "broken.graph").write_bytes((wired / "wiring" / "twin.graph").read_bytes()[:-99])
    with pytest.raises(InputError, match=message):
        compare(wired, "fly.json", *arguments)
    assert not machine.jobs


def test_tuning_needs_a_space(folder, compare):
    make_workspace(folder, space={"train.lr": 0.01})
    with pytest.raises(InputError, match="nothing to change"):
        compare(folder, *MODELS, "--tune", 2)


def test_stored_comparisons_read_as_they_were_printed(folder, compare):
    older = compare(folder, *MODELS, "--seeds", 2, "--tokens", 999)
    newer = compare(folder, *reversed(MODELS), "--seeds", 3, "--tune", 2, "--test")
    compare(folder, "tiny.json", "--test", "--seeds", 2)
    stored = read_comparisons(Workspace(folder))
    assert [json.loads(json.dumps(comparison.as_json())) for comparison in stored] == [newer, older]
    assert read_comparisons(Workspace(folder).changed(name="other")) == []

    for setup in folder.glob(f"runs/*/{SETUP_FILE}"):
        setup.write_text("{")
    for from_the_ledger, comparison in zip(read_comparisons(Workspace(folder)), stored, strict=True):
        assert from_the_ledger.split is None
        scores = {entry.name: entry.scores for entry in comparison.entries}
        assert {entry.name: entry.scores for entry in from_the_ledger.entries} == scores


def test_on_a_ladder_the_arms_run_as_the_search_runs_them_at_its_final_budget(tmp_path, compare, machine):
    (tmp_path / "wide.json").write_text(json.dumps(stack(depth=1, d_model=64)))
    make_workspace(tmp_path, task={"defaults": "auto"}, budget={"tokens": 2000, "final_tokens": 32_000})
    found = compare(tmp_path, *MODELS, "--seeds", 2)
    config = settled(Workspace(tmp_path), report=lambda text: None).config
    final_recipe = config.params_at(config.usual_params, 32_000)
    assert final_recipe["train.batch"] > config.usual_params["train.batch"]
    assert [(job.budget.tokens, job.params) for job in machine.jobs] == [(32_000, final_recipe)] * 4
    assert (found["budget"]["tokens"], found["entries"][0]["params"]) == (32_000, final_recipe)

    machine.jobs.clear()
    compare(tmp_path, *MODELS, "--seeds", 2, "--trial", "1s", "--tune", 2)
    assert {(job.budget.seconds, job.budget.tokens) for job in machine.jobs} == {(1, None)}
