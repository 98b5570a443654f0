import json

import pytest
import torch

from nightloop.api import load_model
from nightloop.config.recipe import Recipe
from nightloop.orchestrator.commands import train as long_training
from nightloop.runs.workspace import Workspace
from nightloop.training import threads
from nightloop.training.long.cycles import CycleBudget, has_stalled
from tests.fake_search import search
from tests.support import make_workspace, prose, write_jsonl
from tests.training.long.test_train import QUICK, same_weights, weights

pytestmark = pytest.mark.slow


@pytest.fixture
def train(tmp_path, cli, no_mlflow):
    """Trains on a text of a few thousand tokens."""
    make_workspace(tmp_path, task={"defaults": "auto"})
    write_jsonl(tmp_path / "text.jsonl", prose(12))

    def run(out, *options):
        return json.loads(cli(tmp_path, "train", "tiny.json", *QUICK, "--batch", 32, "--json", "--out", out, *options))

    return run


def test_a_longer_training_goes_through_the_shorter_ones_model_and_resumes_in_any_cycle(tmp_path, train, monkeypatch):
    long = train("long", "--tokens", 60000)
    first, second, *_ = load_model(tmp_path / "long").card.cycles
    assert second["end"] == 2 * first["end"]
    assert second["recipe"]["train.dropout"] > first["recipe"]["train.dropout"] > 0
    assert second["recipe"]["train.batch"] == 32

    short = train("short", "--tokens", first["end"])
    assert [cycle["loss"] for cycle in short["cycles"]] == [long["cycles"][0]["loss"]]
    assert long["best"]["validation_loss"] <= short["best"]["validation_loss"]

    run = long_training.TrainingRun.run
    first_steps = short["steps"]

    def stopping_around_the_first_end(own, _, *rest):
        return run(own, lambda: own.cursor.steps in (first_steps, first_steps + 2), *rest)

    monkeypatch.setattr(long_training.TrainingRun, "run", stopping_around_the_first_end)
    assert [train("broken", "--tokens", 60000)["finished"] for _ in range(3)] == [False, False, True]
    assert same_weights(weights(tmp_path / "long"), weights(tmp_path / "broken"))


def test_a_training_that_no_longer_gains_ends_long_before_its_time(train):
    outcome = train(
        "m", "--for", "10h", "--lr", 1e-30, "--embedding-lr", 1e-30, "--table-decay", 0, "--weight-decay", 0
    )
    assert (outcome["finished"], len(outcome["cycles"])) == (True, 3)
    assert [has_stalled(losses) for losses in ([3, 4], [3, 4, 2], [3, 2, 4], [3, 4, 3])] == [False, False, False, True]


def test_a_cycle_ends_with_its_tokens_or_with_the_time():
    budget = CycleBudget(tokens=200, seconds=30, first_token=100, first_second=10)
    assert [budget.used(100, 10), budget.used(150, 11), budget.used(110, 25)] == [0, 0.5, 0.75]


def test_a_scaled_batch_that_does_not_fit_is_split_over_passes(tmp_path, cli, no_mlflow, monkeypatch):
    make_workspace(tmp_path)
    command = ["train", "tiny.json", "--tokens", 300, "--precision", "fp32", "--threads", 1, "--out"]
    cli(tmp_path, *command, "whole")
    monkeypatch.setattr(long_training, "training_bytes", lambda setting, windows, context: (windows - 1) * 2**60)
    cli(tmp_path, *command, "split")
    whole, split = (weights(tmp_path / name, "best")["embedding.tokens.weight"] for name in ("whole", "split"))
    assert 0 < (whole - split).abs().max() < 1e-2


@pytest.mark.parametrize(("free_cores", "expected"), [(7.9, 4), (3.8, 4), (3.0, 3), (1.4, 1), (0.2, 1)])
def test_a_training_takes_as_many_threads_as_there_are_free_cores(monkeypatch, free_cores, expected):
    readings = iter([threads._Reading(time=0, free_seconds=0), threads._Reading(time=2, free_seconds=2 * free_cores)])
    monkeypatch.setattr(threads, "_read_cores", lambda: next(readings))
    monkeypatch.setattr(threads, "FIRST_LOOK_SECONDS", 0)
    threads.ThreadGovernor(most=4)
    assert torch.get_num_threads() == expected


def test_a_ladders_champion_goes_on_from_the_recipe_of_its_final_trials(tmp_path, cli, no_mlflow):
    make_workspace(tmp_path, task={"defaults": "auto"}, budget={"tokens": 500, "final_tokens": 2000})
    history = search(tmp_path, 12).history
    champion = history.champion()
    final = Recipe.from_params(Workspace(tmp_path).config.params_at(champion.params, 2000))
    tokens = history.comparable_trials(champion.id)[0].tokens
    cli(tmp_path, "train", "champion", "--out", "m", "--tokens", tokens, *QUICK)
    assert Recipe.from_params(load_model(tmp_path / "m").card.params) == final.model_copy(update={"positions": "all"})
    assert final.batch > champion.params["train.batch"]
