import math
from collections import Counter
from statistics import fmean

import pytest

from nightloop.runs.records import State
from nightloop.search.tpe import recipe_effects
from nightloop.training.job import Outcome
from tests.fake_search import landscape, search
from tests.support import make_workspace

RATES = {"train.lr": {"low": 1e-5, "high": 10, "log": True}}


def tuned_rates(history):
    return [one.params["train.lr"] for one in history.candidates.values() if one.proposer == "optuna"]


def test_auto_shares_one_history_between_all_proposers(tmp_path):
    space = {"train.lr": {"low": 1e-7, "high": 0.01, "log": True}}
    history = search(make_workspace(tmp_path, space=space), 80, lambda job: landscape(job, best_rate=1e-4)).history
    turns = Counter(trial.proposer for trial in history.trials.values())
    assert min(turns["mcmc"], turns["optuna"]) >= 25
    assert 0 < turns["repeat"] <= 80 / 3
    assert {step.proposer for step in history.lineage(history.leader())} == {"start", "mcmc", "optuna"}
    assert len(history.scores(history.leader().id)) == 3
    assert history.scores(history.leader().id)[0] < 1.83  # both the rate and the gate were found


def test_tpe_closes_in_and_keeps_away_from_divergence(tmp_path):
    def cliff(job):
        return Outcome(State.FAILED, reason="diverged") if job.params["train.lr"] > 0.02 else landscape(job)

    history = search(make_workspace(tmp_path, space=RATES, search={"strategy": "optuna"}), 50, cliff).history
    guided = tuned_rates(history)[10:]
    # Of random draws 10% would be within a factor of 2, and 45% would diverge.
    assert fmean(0.004 <= rate <= 0.016 for rate in guided) > 0.25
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
        return Outcome(State.DONE, 5 + effect(job.params) - 0.01 * len(repr(job.setting)))

    history = search(make_workspace(tmp_path, space=RATES), 40, additive).history
    assert len({one.setting_id for one in history.candidates.values() if one.proposer == "optuna"}) > 1
    (first, _), *later = recipe_effects(history)
    assert [found for _, found in later] == pytest.approx([effect(params) - effect(first) for params, _ in later])
