"""`auto` on settings: its families, its grafts and its constraints. Scores come from formulas."""

import math
import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from benchmarks.families import search as search_in_memory
from nightloop.models.parse import parse
from nightloop.models.size import size
from nightloop.report.findings import _new_edits
from nightloop.runs.ledger.records import Role
from nightloop.search.design import Design
from nightloop.search.proposers.families import family_of
from nightloop.search.proposers.features import setting_features
from nightloop.search.proposers.walk_offers import best_of_each_setting
from tests.fake_search import landscape, search
from tests.support import make_workspace

ELMAN = {"elman"}


def run(formula, starts, trials, **options):
    def score(design, seed):
        return formula(design) + random.Random(f"{design.id} {seed}").gauss(0, 0.002)

    return search_in_memory(score, starts, seconds=15, training_tokens=10**7, seed=0, trials=trials, **options)


def proposed(history):
    return [candidate for candidate in history.candidates.values() if candidate.proposer != Role.START]


def rnn_far_ahead(design):
    level = 1.0 if family_of(design) == ELMAN else 2.0
    return level + 0.01 * math.log(design.params["train.lr"] / 0.01) ** 2


def test_a_family_that_is_far_behind_gets_some_trials_and_only_by_its_turns():
    def attention_trials(**options):
        history = run(rnn_far_ahead, ["rnn", "llama"], trials=30, **options)
        settled = proposed(history)[2:]  # the first are proposed before both starts have a score
        return Counter(family_of(Design.of(candidate)) for candidate in settled)[frozenset({"attention"})]

    with_turns = attention_trials()
    assert 3 <= with_turns <= 7
    assert attention_trials(without=["turns", "grafts"]) < with_turns


def test_recall_is_among_the_first_proposals_and_reaches_both_families():
    def formula(design):
        return rnn_far_ahead(design) - (0.5 if design.setting.root["recall"] else 0)

    history = run(formula, ["rnn", "llama"], trials=12)
    with_recall = [candidate for candidate in proposed(history) if candidate.setting.get("recall")]
    assert with_recall[0] in proposed(history)[:2]
    assert with_recall[0].proposer == "graft"
    assert "(as in recall" in with_recall[0].edit
    assert {history.lineage(candidate)[0].name for candidate in with_recall} == {"rnn", "llama"}


def test_a_part_that_helps_one_start_is_grafted_onto_another():
    def formula(design):
        return (2.0 if family_of(design) == ELMAN else 2.2) - (0.4 if design.setting.head["transform"] else 0)

    history = run(formula, ["bert-causal", "llama", "rnn"], trials=30)
    grafts = [candidate for candidate in proposed(history) if "lm_head.transform false -> true" in candidate.edit]
    assert any(candidate.proposer == "graft" and candidate.name.startswith("rnn") for candidate in grafts)


def test_a_setting_is_ranked_by_its_best_recipe():
    leaders = [SimpleNamespace(setting_id=setting, rank=rank) for rank, setting in enumerate("aabacb")]
    assert [leader.rank for leader in best_of_each_setting(leaders, 2)] == [0, 2]


@pytest.mark.parametrize("strategy", ["auto", "mcmc"])
def test_no_trial_goes_to_a_setting_that_is_too_large(tmp_path, strategy):
    def reporting_its_size(job):
        return replace(landscape(job), metrics={"parameters": size(parse(job.model), 31).parameters})

    task = {"constraints": {"parameters": {"max": "25k"}}}
    history = search(make_workspace(tmp_path, task=task, search={"strategy": strategy}), 14, reporting_its_size).history
    settings = {Design.of(candidate).setting for candidate in proposed(history)}
    assert len(settings) >= 4
    assert max(size(setting, 31).parameters for setting in settings) <= 25_000


def test_with_every_name_fixed_only_recipes_are_tried_for_each_family(tmp_path):
    keys = {"locks": {"domains": {"*": "fixed"}}}
    history = search(make_workspace(tmp_path, task={"start": ["tiny.json", "rnn"]}, search=keys), trials=12).history
    settings = Counter(candidate.setting_id for candidate in proposed(history))
    assert len(settings) == 2


def test_the_report_collapses_edits_that_undo_each_other(tmp_path):
    keys = {"strategy": "mcmc", "temperature": 99, "locks": {"domains": {"*": "fixed", "d_model": [64, 96, 192]}}}
    history = search(make_workspace(tmp_path, search=keys), trials=8).history
    lineage = max(map(history.lineage, history.candidates.values()), key=len)
    assert len(lineage) >= 3
    assert _new_edits(history, lineage, set(), lineage[0]) == f"d_model 32 -> {lineage[-1].setting['d_model']}"


def test_no_trial_goes_to_a_leader_that_a_new_constraint_makes_too_large(tmp_path):
    def the_larger_the_better(job):
        parameters = size(parse(job.model), 31).parameters
        outcome = landscape(job)
        return replace(outcome, score=outcome.score - parameters / 10**4, metrics={"parameters": parameters})

    keys = {"locks": {"domains": {"*": "fixed", "d_model": [32, 64]}}}
    search(make_workspace(tmp_path, search=keys), 5, the_larger_the_better)
    make_workspace(tmp_path, search=keys, task={"constraints": {"parameters": {"max": "20k"}}})
    history = search(tmp_path, 9, the_larger_the_better).history
    sizes = [trial.metrics["parameters"] for trial in history.trials.values()]
    assert max(sizes[:5]) > 20_000 >= max(sizes[5:])


def test_a_model_without_layers_has_features():
    bigram = parse({"forward": [{"lm_head": {}}]}, vocab_size=64, context=16)
    assert setting_features(bigram, context=16)["layers"] == 0
