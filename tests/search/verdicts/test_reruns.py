"""Reruns are spent where they can change the answer, as docs/search.md states it."""

import math
import random
from statistics import fmean

import pytest

from nightloop.runs.ledger.records import CONFIRMING, Role, Ruling, State
from nightloop.search.verdicts.evidence import evidence, needed
from nightloop.search.verdicts.paired_test import FEWEST_PAIRS
from tests.search.verdicts.simulated import Simulated


def ever_better(candidate, trial, luck):
    return luck - 10 * candidate.params["x"]


@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize("limit", [10, 16, 25, 50, 100])
def test_a_limited_search_ends_by_crowning_a_late_candidate(limit, workers):
    for seed in range(2):
        history = Simulated(ever_better, seed=seed).run(limit, workers=workers)
        assert history.promotions >= 1
        assert history.champion().params["x"] >= limit - 12 - workers


def test_a_search_that_is_too_short_for_a_test_reruns_nothing():
    assert Simulated(ever_better).run(9).reruns == 0


def test_a_narrower_lead_is_given_more_trials_at_the_end():
    def first_trial_of_the_test(gain, seed):
        search = Simulated(lambda candidate, _, luck: luck - gain * (candidate.params["x"] > 0), seed=seed)
        assert search.run(60).promotions == 1
        return search.roles().index(Role.VERDICT)

    huge, narrow = (fmean(first_trial_of_the_test(gain, seed) for seed in range(5)) for gain in (100, 5))
    assert narrow + 1 < huge


def test_a_search_that_improves_fast_puts_its_verdicts_off_but_not_for_ever():
    history = Simulated(ever_better).run(stop_at=150)
    assert history.promotions == 3
    assert history.reruns < 150 / 4


def test_reruns_keep_to_about_a_third_however_many_candidates_look_good():
    history = Simulated(lambda _, trial, luck: luck - 3 * (trial.seed == 0)).run(stop_at=200)
    assert (history.promotions, 50 < history.reruns < 200 * 0.42) == (0, True)


@pytest.mark.parametrize("limit", [12, 40, math.inf])
@pytest.mark.parametrize("workers", [1, 3])
def test_a_deterministic_script_costs_two_reruns(limit, workers):
    search = Simulated(lambda candidate, *_: random.Random(candidate.params["x"]).random())
    history = search.run(limit, stop_at=min(limit, 60), workers=workers)
    assert history.champion() is history.leader()
    assert history.reruns <= (2 if limit > 12 else 3)  # a few candidates say too little of how coarse the score is


def test_a_coarse_score_that_ties_by_luck_seldom_passes_for_deterministic():
    """Two scores tie three times in ten. If two ties were enough, one search in ten would crown its luckiest."""
    histories = [Simulated(lambda *args: round(args[-1] * 0.9), seed=seed).run(stop_at=16) for seed in range(60)]
    assert fmean(history.promotions > 0 for history in histories) <= 0.03


def test_one_branch_that_repeats_does_not_speak_for_a_noisy_one():
    space = {"model": ["svm", "forest"], "c": {"low": 0, "high": 11, "when": {"model": "svm"}}}
    space["depth"] = {"low": 1, "high": 12, "when": {"model": "forest"}}

    def score(candidate, trial, luck):
        if candidate.params["model"] == "svm":
            return -candidate.params["c"]
        return luck - (20 if trial.seed == 0 else 0)

    history = Simulated(score, space=space, start={"model": "svm", "c": 0}).run(stop_at=120)
    assert history.champion().params == {"model": "svm", "c": 11}


def test_a_pruned_candidate_is_never_screened_and_runs_in_full_if_submitted():
    def prune_the_odd(candidate, trial, luck):
        if candidate.params["x"] % 2 and trial.proposer == "grid":
            return {"state": State.PRUNED, "estimate": -99.0}
        return luck - 20 * (candidate.params["x"] == 3)

    search = Simulated(prune_the_odd)
    history = search.run(40)
    rerun = [history.candidates[trial.candidate] for trial in history.trials.values() if trial.proposer in CONFIRMING]
    assert not [candidate for candidate in rerun if candidate.params["x"] % 2]
    assert search.judge("start", x=3)[0] is Ruling.BETTER


def test_no_challenger_could_win_on_fewer_pairs_without_a_prior():
    assert evidence([1.0] * (FEWEST_PAIRS - 1)) < needed(1) <= evidence([1.0] * FEWEST_PAIRS)
