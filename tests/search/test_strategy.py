import math
from collections import Counter
from itertools import product
from statistics import fmean

import pytest
import scipy.stats

from benchmarks.search import search as replayed
from nightloop.runs.ledger.records import State
from nightloop.search.proposers.tpe import recipe_results
from nightloop.training.job import Outcome
from tests.fake_search import landscape, search
from tests.support import make_workspace

pytestmark = pytest.mark.slow

RATES = {"train.lr": {"low": 1e-5, "high": 10, "log": True}}


def proposed_by(proposer, history):
    return [candidate for candidate in history.candidates.values() if candidate.proposer == proposer]


def test_auto_finds_both_the_rate_and_the_gate(tmp_path):
    space = {"train.lr": {"low": 1e-7, "high": 0.01, "log": True}}
    locks = {"domains": {"*": "fixed", "mlp.*": "free"}}
    make_workspace(tmp_path, space=space, search={"locks": locks})
    history = search(tmp_path, 48, lambda job: landscape(job, best_rate=1e-4)).history
    assert {step.proposer for step in history.lineage(history.champion())} >= {"start", "mcmc", "gp"}
    assert history.loss(history.champion().id) < 1.85


def test_auto_gives_the_trials_to_whichever_pays_off(tmp_path):
    def share_of_recipes(name, score):
        turns = Counter()
        for seed in range(3):
            folder = make_workspace(tmp_path / f"{name}{seed}", search={"seed": seed})
            turns += search(folder, 40, lambda job: Outcome(State.DONE, score(job))).history.trials_by_proposer
        return turns["gp"] / (turns["gp"] + turns["mcmc"] + turns["graft"])

    def by_recipe(job):
        return (
            2 + math.log(job.params["train.lr"] / 0.004) ** 2 + math.log(job.params["train.embedding_lr"] / 0.04) ** 2
        )

    assert share_of_recipes("recipe", by_recipe) > 0.4
    assert share_of_recipes("setting", lambda job: 9 - len(repr(job.model)) / 200) < 0.3


def test_auto_does_in_50_trials_what_random_search_does_not_in_200():
    """On the table of real trials, with a margin of two standard errors."""
    auto = [replayed("table", "auto", seed, confirm=False, trials=50)[50] for seed in range(6)]
    chance = [replayed("table", "random", seed, confirm=False, trials=200)[200] for seed in range(30)]
    assert fmean(chance) - fmean(auto) > 2 * math.hypot(scipy.stats.sem(auto), scipy.stats.sem(chance))


def test_the_grid_tries_every_point_once_and_a_wider_one_only_the_new(tmp_path):
    def points(rates):
        space = {"train.batch": {"low": 1, "high": 3}, "train.lr": rates}
        history = search(make_workspace(tmp_path, space=space, search={"strategy": "grid"})).history
        first_tries = [t for t in history.trials.values() if t.proposer in ("start", "grid")]
        return [tuple(history.candidates[t.candidate].params[name] for name in space) for t in first_tries]

    narrow = points([0.01, 0.02])
    wide = points([0.005, 0.01, 0.02])
    assert sorted(wide) == list(product([1, 2, 3], [0.005, 0.01, 0.02]))
    assert wide[:6] == narrow


def test_random_draws_cover_a_log_range_evenly(tmp_path):
    history = search(make_workspace(tmp_path, space=RATES, search={"strategy": "random"}), 150).history
    logs = [math.log10(candidate.params["train.lr"]) for candidate in proposed_by("random", history)]
    assert len(logs) >= 99
    assert scipy.stats.kstest(logs, scipy.stats.uniform(-5, 6).cdf).pvalue > 0.01


def test_tpe_closes_in_and_keeps_away_from_divergence(tmp_path):
    def cliff(job):
        return Outcome(State.FAILED, reason="diverged") if job.params["train.lr"] > 0.02 else landscape(job)

    history = search(make_workspace(tmp_path, space=RATES, search={"strategy": "optuna"}), 100, cliff).history
    guided = [candidate.params["train.lr"] for candidate in proposed_by("optuna", history)[10:]]
    # Of random draws 10% would be within a factor of 2, and 45% would diverge.
    assert fmean(0.004 <= rate <= 0.016 for rate in guided) > 0.2
    assert fmean(rate > 0.02 for rate in guided) < 0.35


def test_a_finite_space_is_used_up_and_then_the_search_ends(tmp_path):
    space = {"train.batch": [1, 2, 4], "train.optimizer": ["muon", "adamw"]}
    engine = search(make_workspace(tmp_path, space=space, search={"strategy": "optuna"}))
    assert len(engine.history.candidates) == 6
    assert engine.stop_reason() == "the proposers have nothing new to try"


def test_none_runs_each_start_once_however_it_is_spelled(tmp_path):
    make_workspace(tmp_path, task={"start": ["llama", "tiny.json", "LLAMA"]}, search={"strategy": "none"})
    history = search(tmp_path).history
    assert [history.candidates[trial.candidate].name for trial in history.trials.values()] == ["llama", "tiny"]


def test_a_recipes_effect_is_separated_from_its_settings_level(tmp_path):
    def effect(params):
        return 0.1 * math.log(params["train.lr"])

    def additive(job):
        return Outcome(State.DONE, 5 + effect(job.params) - 0.01 * len(repr(job.model)))

    history = search(make_workspace(tmp_path, space=RATES), 40, additive).history
    assert len({candidate.setting_id for candidate in proposed_by("gp", history)}) > 1
    first, *later = recipe_results(history)
    expected = [effect(result.params) - effect(first.params) for result in later]
    assert [result.effect for result in later] == pytest.approx(expected)
