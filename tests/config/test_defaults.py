"""Where loop.yaml is silent, a search suits the device that it begins on."""

import json
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nightloop.config.budget import Budget
from nightloop.config.defaults import FOR_CPU, FOR_GPU
from nightloop.config.recipe import Q_RECIPE, Recipe
from nightloop.config.space import within
from nightloop.errors import InputError
from nightloop.orchestrator.engine.plan import search_plan
from nightloop.runs.ledger.records import Trial, candidate_id
from nightloop.runs.templates import write_template
from nightloop.runs.workspace import Workspace
from nightloop.tasks.lm.ready import prepare_task
from nightloop.tasks.opening import settled
from tests.fake_search import search, story
from tests.support import make_workspace

AUTO = {"gpus": "auto"}


@pytest.fixture
def fit_gpu(monkeypatch):
    return lambda present: monkeypatch.setattr("nightloop.runs.workspace.torch_has_a_gpu", lambda: present)


@pytest.mark.parametrize(
    ("present", "workers", "expected"),
    [
        (False, AUTO, FOR_CPU),
        (True, AUTO, FOR_GPU),
        (True, {"gpus": 0}, FOR_CPU),
        (True, AUTO | {"address": "head:6379"}, FOR_CPU),
        (False, {"gpus": 1, "address": "head:6379"}, FOR_GPU),
    ],
)
def test_the_workers_device_decides(tmp_path, fit_gpu, present, workers, expected):
    fit_gpu(present)
    assert Workspace(make_workspace(tmp_path, workers=workers)).config.defaults == expected


@pytest.mark.parametrize(
    ("present", "data", "batch", "widest"), [(False, "builtin", 2, 256), (True, "builtin-large", 32, 768)]
)
def test_the_template_follows_the_device(tmp_path, fit_gpu, present, data, batch, widest):
    fit_gpu(present)
    workspace = Workspace(write_template(tmp_path, "q").parent)
    plan = search_plan(workspace)
    assert [entry.path for entry in workspace.config.lm.data] == [data]
    assert {design.params["train.batch"] for _, design in plan.starts} == {batch}
    assert ("llama-wide" in dict(plan.starts)) == present
    assert max(plan.moves.domains.values["root.d_model"]) == widest


def test_what_the_file_says_holds_on_a_gpu(tmp_path, fit_gpu):
    fit_gpu(True)
    locks = {"domains": {"*": "fixed"}}
    workspace = Workspace(make_workspace(tmp_path, workers=AUTO, space={"train.batch": [4]}, search={"locks": locks}))
    plan = search_plan(workspace)
    assert [entry.path for entry in workspace.config.lm.data] == ["text.jsonl"]
    assert plan.starts[0][1].params == {**FOR_GPU.recipe, "train.batch": 4}
    assert plan.moves.domains.values["root.d_model"] == (32,)


@pytest.mark.parametrize("began_on_a_gpu", [False, True])
def test_a_search_keeps_the_defaults_that_it_began_with(tmp_path, fit_gpu, began_on_a_gpu):
    fit_gpu(began_on_a_gpu)
    began_with = Workspace(make_workspace(tmp_path, workers=AUTO)).config.defaults
    search(tmp_path, trials=1)
    fit_gpu(not began_on_a_gpu)
    assert Workspace(tmp_path).config.defaults == began_with


def test_a_ledger_that_names_no_defaults_has_the_cpus(tmp_path, fit_gpu):
    fit_gpu(True)
    search(make_workspace(tmp_path, workers=AUTO), trials=1)
    with closing(sqlite3.connect(Workspace(tmp_path).ledger)) as connection, connection:
        connection.execute("DELETE FROM facts WHERE key = 'defaults'")
    assert Workspace(tmp_path).config.defaults == FOR_CPU


@pytest.mark.parametrize("defaults", [FOR_CPU, FOR_GPU])
def test_the_default_recipe_lies_in_the_default_space(defaults):
    assert within(defaults.space, {}, defaults.recipe) == defaults.recipe


def test_a_trial_that_reads_the_text_often_is_pointed_out_unless_it_can_be_regularised(tmp_path):
    task = prepare_task(Workspace(make_workspace(tmp_path)), print)
    once = Trial(id=7, candidate="", seed=0, proposer="start", tokens=task.corpus.count("train"))
    thrice = replace(once, tokens=3 * once.tokens)
    assert task.warning([once]) is None
    assert "Trial 7 made 3.0 passes over the training text" in task.warning([once, thrice])
    task = prepare_task(Workspace(make_workspace(tmp_path, space={"train.dropout": [0, 0.3]})), print)
    assert task.warning([thrice]) is None


def test_the_q_template_has_the_published_protocol_and_the_plain_one_has_not(tmp_path, fit_gpu, cli):
    fit_gpu(False)
    cli(tmp_path / "q", "init", "q")
    cli(tmp_path / "plain", "init")
    q, plain = (search_plan(Workspace(tmp_path / name)) for name in ("q", "plain"))
    published = {"optimizer": "muon", "lr": 0.01, "embedding_lr": 0.02, "batch": 2, "momentum": 0.7}
    published |= {"weight_decay": 0.0, "warmup": 0.02, "cooldown": 0.6}
    assert dict(q.starts)["llama"].params == {f"train.{name}": value for name, value in published.items()}
    assert list(q.workspace.config.space) == ["train.lr", "train.embedding_lr", "train.batch", "train.momentum"]
    assert dict(plain.starts)["recall"].params["train.positions"] == "all"
    assert {"train.positions", "train.growth", "train.decay"} < plain.workspace.config.space.keys()


def test_a_neutral_parameter_makes_no_new_candidate_of_a_recipe():
    assert candidate_id("a", Recipe().params) == candidate_id("a", Q_RECIPE)
    assert candidate_id("a", Recipe(growth=0.1).params) != candidate_id("a", Q_RECIPE)
    assert candidate_id("a", {"train.lr": 0.1, "train.dropout": 0.0}) != candidate_id("a", {"train.lr": 0.1})


@given(st.sampled_from([FOR_CPU, FOR_GPU]), st.integers(1, 10**12), st.integers(1, 2**20), st.integers(2, 10**11))
def test_a_fitted_recipe_is_valid_and_lies_in_its_space(device, tokens, context, training_tokens):
    defaults = device.fitted(Budget(tokens=tokens), context, training_tokens)
    recipe = Recipe.from_params(defaults.recipe)
    assert within(defaults.space, {}, defaults.recipe) == recipe.params
    assert ("train.dropout" in defaults.space) == (recipe.table_decay > 0) == (tokens > 2 * training_tokens)
    assert recipe.table_decay * recipe.embedding_lr < 1


def fitted_workspace(folder, tokens):
    return make_workspace(folder, task={"defaults": "auto"}, budget={"tokens": tokens})


def test_a_small_text_brings_regularisers_and_its_search_resumes_exactly(tmp_path, monkeypatch, cli):
    whole = search(fitted_workspace(tmp_path / "whole", 10**6), trials=8).history
    assert whole.candidates[whole.trials[1].candidate].params["train.dropout"] > 0
    search(fitted_workspace(tmp_path / "broken", 10**6), trials=8, turns=3)
    monkeypatch.setattr("nightloop.config.fitting.FEW_PASSES", 10**9)  # as a later release might
    assert story(search(tmp_path / "broken", trials=8).history) == story(whole)

    text = prepare_task(Workspace(tmp_path / "whole"), report=lambda text: None).corpus.count("train")
    passes = whole.trials_of(whole.champion().id)[0].tokens / text
    for command in (["status"], ["show", "champion"]):
        assert json.loads(cli(tmp_path / "whole", *command, "--json"))["passes"] == pytest.approx(passes)
        assert "passes over the training text" in cli(tmp_path / "whole", *command)


def test_a_comparison_with_a_budget_of_its_own_gets_a_recipe_for_that(tmp_path):
    search(fitted_workspace(tmp_path, 2000), trials=1)
    workspace = Workspace(tmp_path)
    assert settled(workspace, print).config.usual_params["train.dropout"] == 0
    assert settled(workspace.changed(budget=Budget(tokens=10**6)), print).config.usual_params["train.dropout"] > 0


def test_a_search_that_began_with_q_refuses_to_be_fitted(tmp_path):
    search(make_workspace(tmp_path), trials=1)
    with pytest.raises(InputError, match=r"task\.defaults: this search began with q"):
        search(fitted_workspace(tmp_path, 2000), trials=2)
