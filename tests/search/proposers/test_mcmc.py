import json

import pytest

from nightloop.runs.ledger.records import State
from nightloop.training.job import Outcome
from tests.fake_search import search, story
from tests.support import history_of, make_workspace


def walking(folder, domains=None, locks=None, **changes):
    restricted = {"domains": {"*": "fixed"} | domains} if domains else {}
    return make_workspace(folder, search={"strategy": "mcmc", "locks": restricted | (locks or {})}, **changes)


def walked(history):
    return [history.candidates[trial.candidate] for trial in history.trials.values() if trial.proposer == "mcmc"]


def test_the_walk_climbs_and_trains_nothing_twice(tmp_path):
    wanted = ['"gated": true', '"qk_norm": true', '"tie_embedding": false']

    def three_steps_away(job):
        return Outcome(State.DONE, 3 - 0.3 * sum(feature in json.dumps(job.model) for feature in wanted))

    walking(tmp_path, {"mlp.*": "free", "attention.*": "free", "lm_head.*": "free"})
    history = search(tmp_path, 120, three_steps_away).history
    assert history.loss(history.champion().id) == pytest.approx(2.1)
    assert len({candidate.setting_id for candidate in walked(history)}) == len(walked(history)) >= 80
    assert len({json.dumps(candidate.params) for candidate in walked(history)}) == 1


def test_the_walk_never_stands_on_a_failure(tmp_path):
    def biases_diverge(job):
        return Outcome(State.FAILED, reason="diverged") if "bias" in repr(job.model) else Outcome(State.DONE, 2.0)

    history = search(walking(tmp_path, {"mlp.*": "free", "lm_head.*": "free"}), 30, biases_diverge).history
    assert history.counts[State.FAILED] > 0
    assert all(history.scores(candidate.parent) for candidate in walked(history))


def test_parallel_chains_start_from_different_anchors(tmp_path):
    history = search(walking(tmp_path, task={"start": ["llama", "gpt2", "mamba"]}), 15, workers=5).history
    assert {history.lineage(candidate)[0].name for candidate in walked(history)} == {"llama", "gpt2", "mamba"}


def test_a_chain_that_finds_nothing_new_says_so_and_a_wider_domain_revives_it(tmp_path, cli):
    engine = search(walking(tmp_path, {"mlp.hidden_dim": [32, 64, 96]}))
    assert (len(engine.history.candidates), engine.stop_reason()) == (3, "the proposers have nothing new to try")
    assert "1, of which 1 ended, having found nothing new" in cli(tmp_path, "status")
    modes = json.loads(cli(tmp_path, "status", "--json"))["walk"]["modes"]
    assert modes["default"]["accepted"] > 0 == modes["attention.heads"]["legal"]
    assert len(search(walking(tmp_path, {"mlp.hidden_dim": [32, 64, 96, 128]})).history.candidates) == 4


def test_a_kill_inside_a_lock_group_resumes_exactly(tmp_path):
    locks = {"entry_weight": 5, "inner_steps": 6}
    unbroken = search(walking(tmp_path / "a", locks=locks), 14)
    folder = walking(tmp_path / "b", locks=locks)
    inside = 0
    for _ in range(14):
        [chain] = search(folder, 14, turns=2).metadata.proposers["walk"]["chains"]
        inside += chain["mode"] is not None and 0 < chain["steps_left"] < 6
    assert inside >= 5
    assert story(history_of(folder)) == story(unbroken.history)


def test_the_walk_never_stands_where_a_metric_breaks_its_constraint(tmp_path):
    def biases_are_better_but_slow(job):
        has_bias = "bias" in repr(job.model)
        return Outcome(State.DONE, 1.0 if has_bias else 2.0, metrics={"tokens_per_second": 1 if has_bias else 9})

    folder = walking(
        tmp_path, {"mlp.*": "free", "lm_head.*": "free"}, task={"constraints": {"tokens_per_second": {"min": 5}}}
    )
    history = search(folder, 20, biases_are_better_but_slow).history
    assert any(history.is_infeasible(candidate.id) for candidate in walked(history))
    assert not any(history.is_infeasible(candidate.parent) for candidate in walked(history))
