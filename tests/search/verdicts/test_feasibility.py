"""A champion is always feasible, also where a constrained metric is noisy."""

import random
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightloop.runs.ledger.records import Ruling
from tests.search.verdicts.simulated import Simulated

BOUND = {"latency": {"max": 10.5}}


def trade_off(score_noise, latency_noise):
    """The larger x is, the better and the slower. The best feasible x is 10."""

    def outcome(candidate, trial, luck):
        x = candidate.params["x"]
        jitter = random.Random(luck).gauss(0, latency_noise)
        return {"score": score_noise * luck - 10 * x, "metrics": {"latency": (x + 0.01) * (1 + jitter)}}

    return outcome


@pytest.mark.parametrize("score_noise", [0, 1])
def test_the_best_feasible_candidate_wins(score_noise):
    assert Simulated(trade_off(score_noise, 0), constraints=BOUND).run(40).champion().params == {"x": 10}


@settings(max_examples=8)
@given(st.integers(0, 999), st.sampled_from([0, 1]), st.integers(1, 3), st.sampled_from([0, 20]))
def test_no_champion_is_ever_infeasible_by_its_own_trials(seed, score_noise, workers, start):
    search = Simulated(trade_off(score_noise, 0.2), start={"x": start}, constraints=BOUND, seed=seed)
    for trials in range(4, 61, 4):
        history = search.run(60, stop_at=trials, workers=workers)
        champion = history.champion()
        assert fmean(trial.metrics["latency"] for trial in history.trials_of(champion.id)) <= 10.5
    assert champion.params["x"] >= 3


@pytest.mark.parametrize("score_noise", [0, 1])
def test_a_lucky_latency_seldom_makes_a_champion(score_noise):
    """The latency of x = 11 is only half a standard deviation over the bound, which three trials cannot always tell."""
    searches = [Simulated(trade_off(score_noise, 0.1), constraints=BOUND, seed=seed) for seed in range(20)]
    chosen = [search.run(36).champion().params["x"] for search in searches]
    assert fmean(x > 10 for x in chosen) <= 0.3
    assert 5 < min(chosen) <= max(chosen) < 13


def test_a_search_with_an_infeasible_start_has_no_champion_until_a_submission_is_feasible():
    search = Simulated(trade_off(1, 0), start={"x": 20}, tuner="none", constraints=BOUND)
    assert search.run().champion() is None
    ruling, reason, trials = search.judge("slow", x=30)
    assert (ruling, trials) == (Ruling.REJECTED, 1)
    assert reason == "it breaks a constraint: latency is 30.01, over the maximum of 10.5"
    search.judge("quick", x=5)
    assert search.history.champion().name == "quick"
    assert search.judge("slow too", x=11)[0] is Ruling.REJECTED


def test_a_champion_that_turns_out_infeasible_gives_way_to_the_next_best_and_not_to_the_start():
    def slow_once_measured(candidate, trial, luck):
        outcome = trade_off(1, 0)(candidate, trial, luck)
        if candidate.params["x"] == 10 and trial.proposer == "measure":
            outcome["metrics"]["latency"] = 99
        return outcome

    history = Simulated(slow_once_measured, constraints=BOUND).run(stop_at=60)
    assert history.champion().params == {"x": 9}
    assert "the last champion breaks a constraint (latency is" in history.champion_verdict.reason
