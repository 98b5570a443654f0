"""Whole searches on a ladder, in memory, with scores from formulas."""

import math
import random
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.ladder.clocked import clocked_search
from benchmarks.ladder.verdicts import misleading_search
from benchmarks.tuning.ours import TASK
from nightloop.config.loop_yaml import Config
from nightloop.runs.code.store import Code
from nightloop.runs.ledger.records import CONFIRMING, Role, Ruling, State
from nightloop.search.design import Design
from nightloop.search.ladder.forecast import forecasts_of
from nightloop.search.walk.moves import Moves
from tests.search.verdicts.simulated import Simulated

SHORT, MIDDLE, FINAL = 15, 60, 240
BUDGET = {"trial": SHORT, "final": FINAL}
SIZES = {"size": {"low": 0.0, "high": 1.0}}


def turning_over(candidate, trial):
    """The best size is 0.2 at the shortest rung, 0.5 at the middle one, and 0.8 at the final one."""
    best = 0.2 + 0.3 * math.log(trial.budget / SHORT, 4)
    return 10 / trial.budget + (candidate.params["size"] - best) ** 2


def with_luck(formula, deviation=0.002):
    def score(candidate, trial):
        luck = random.Random(f"{candidate.id} {trial.seed} {trial.budget}").gauss(0, deviation)
        return formula(candidate, trial) + luck

    return score


def night(score, *, finals, workers=1, tuner="auto", starts=(0.0,), seed=0):
    config = Config(task=TASK, space=SIZES, budget=BUDGET, search={"strategy": tuner, "seed": seed})
    designs = [Design(Code(id=f"code{size}", snapshot=""), {"size": size}) for size in starts]
    moves = Moves(config.search.locks, designs, context=0, space=config.space)
    named = [(f"start{number}", design) for number, design in enumerate(designs)]
    return clocked_search(config, named, moves, score, seconds=finals * FINAL / workers, workers=workers)


def test_a_slow_starter_becomes_champion_though_short_trials_favour_a_fast_fader():
    history = night(with_luck(turning_over), finals=22)
    assert history.at(SHORT).leader().params["size"] == pytest.approx(0.2, abs=0.1)
    assert history.champion().params["size"] == pytest.approx(0.8, abs=0.12)
    assert history.champion_verdict.ruling is Ruling.BETTER


def test_the_forecasts_learn_the_turnover_from_the_climbers():
    search = Simulated(
        lambda *known: turning_over(*known[:2]), space=SIZES, start={"size": 0.0}, tuner="random", budget=BUDGET
    )
    history = search.run(stop_at=70)
    forecasts = forecasts_of(search.situation(), [SHORT, MIDDLE, FINAL])
    unclimbed = [forecast.candidate for forecast in forecasts if forecast.rung == SHORT]
    assert unclimbed[0].params["size"] > 0.55 > history.at(SHORT).leader().params["size"]


@pytest.mark.parametrize(("finals", "workers"), [(14.5, 2), (30, 4), (90, 16)])
def test_a_night_keeps_the_time_for_its_closing_verdict(finals, workers):
    history = night(with_luck(turning_over), finals=finals, workers=workers, tuner="random")
    first = history.verdicts[0]
    assert history.candidates[first.challenger].proposer == Role.START
    assert Ruling.BETTER in [verdict.ruling for verdict in history.verdicts]
    assert all(trial.budget == FINAL for trial in history.trials.values() if trial.proposer == Role.VERDICT)
    assert sum(trial.budget for trial in history.trials.values()) > 0.85 * finals * FINAL


def test_time_is_shared_out_and_most_trials_stay_short():
    history = night(with_luck(turning_over, deviation=0.05), finals=40, tuner="random")
    counts = Counter(trial.budget for trial in history.trials.values() if trial.proposer not in CONFIRMING)
    seconds = {rung: rung * count for rung, count in counts.items()}
    assert all(0.15 < share / sum(seconds.values()) < 0.55 for share in seconds.values())
    assert counts[SHORT] > 3 * (counts[MIDDLE] + counts[FINAL])


def test_a_night_too_short_for_a_test_crowns_its_best_finalist_and_says_so():
    history = night(with_luck(turning_over), finals=8, workers=2, tuner="random")
    (verdict,) = history.verdicts
    assert (verdict.ruling, verdict.challenger) == (Ruling.FIRST, history.leader().id)
    assert "may be luck" in verdict.reason
    assert len(history.ranked()) >= 2


def test_no_seed_of_a_test_is_one_on_which_the_challenger_climbed():
    for seed in range(3):
        history = misleading_search(seed, finals=16, workers=2, gain=8)
        test = history.verdicts[1]
        earlier = [trial for trial in history.trials_of(test.challenger) if trial.proposer != Role.VERDICT]
        assert len(test.seeds) >= 3
        assert {trial.seed for trial in earlier if trial.id <= test.trials or not test.trials}.isdisjoint(test.seeds)


def test_only_the_best_starts_run_at_the_final_budget_and_one_that_fails_there_gives_way():
    def score(candidate, trial):
        size = candidate.params["size"]
        return None if size == 0.1 and trial.budget == FINAL else size + 1 / trial.budget

    history = night(score, finals=15, tuner="none", starts=(0.9, 0.1, 0.2, 0.7, 0.8))
    finalists = [history.candidates[trial.candidate] for trial in history.trials.values() if trial.budget == FINAL]
    assert [candidate.params["size"] for candidate in finalists] == [0.1, 0.2]
    assert history.champion_verdict.challenger == finalists[1].id


def test_a_constraint_that_nobody_keeps_yet_does_not_send_every_candidate_to_the_final_budget():
    def outcome(candidate, trial, luck):
        latency = (1.1 - candidate.params["size"]) * trial.budget
        return {"score": candidate.params["size"] + 0.001 * luck, "metrics": {"latency": latency}}

    search = Simulated(
        outcome, space=SIZES, start={"size": 0.0}, tuner="random", budget=BUDGET, constraints={"latency": {"max": 20}}
    )
    history = search.run(60)
    assert history.champion() is None
    assert 2 <= len(history.ranked()) <= 8


def test_a_script_whose_scores_repeat_is_rerun_only_at_the_shortest_rung():
    history = night(turning_over, finals=15, tuner="random")
    assert {trial.budget for trial in history.trials.values() if trial.proposer in CONFIRMING} == {SHORT}
    assert history.promotions > 0


def test_of_two_equal_ways_the_cheaper_gets_more_trials():
    def score(candidate, trial):
        size = candidate.params["size"]
        loss = with_luck(lambda *_: (abs(size - 0.5) - 0.25) ** 2, deviation=0.01)(candidate, trial)
        return replace(trial, state=State.DONE, score=loss, seconds=trial.budget * 0.01 ** abs(size - dear_end))

    for dear_end in (0, 1):
        candidates = night(score, finals=6, starts=(0.5,)).candidates.values()
        dear = [candidate for candidate in candidates if abs(candidate.params["size"] - dear_end) < 0.5]
        assert len(dear) < 0.45 * len(candidates)


@settings(max_examples=12)
@given(
    tuner=st.sampled_from(["auto", "optuna", "mcmc", "random", "grid", "none"]),
    finals=st.sampled_from([1.2, 3, 15]),
    workers=st.integers(1, 3),
    seed=st.integers(0, 99),
)
def test_any_night_on_a_bad_machine_keeps_the_rules(tuner, finals, workers, seed):
    def score(candidate, trial):
        draw = random.Random(f"{seed} {trial.id}").random()
        if draw < 0.1:
            return replace(trial, state=State.FAILED, reason="lost")
        return None if draw < 0.15 else with_luck(turning_over)(candidate, trial)

    history = night(score, finals=finals, workers=workers, tuner=tuner, starts=(0.0, 1.0), seed=seed)
    trials = history.trials.values()
    assert len({(trial.candidate, trial.seed, trial.budget) for trial in trials}) == len(trials)
    assert all(history.final_trials(verdict.challenger) for verdict in history.verdicts)


class TestSubmissions:
    @pytest.fixture
    def search(self):
        def outcome(candidate, trial, luck):
            shortness = math.log(FINAL / trial.budget, 4)
            if candidate.setting_id == "broken":
                return {"state": State.FAILED, "at_fault": True, "reason": "it crashed"}
            offsets = {"slow": 0.15 * shortness - 0.1, "hopeless": 1.0}
            return 0.1 * shortness + offsets.get(candidate.setting_id, 0) + 0.002 * luck

        search = Simulated(outcome, tuner="none", budget=BUDGET)
        search.run()
        return search

    def test_a_slow_starter_wins_at_the_final_budget(self, search):
        search.judge("the same")
        ruling, *_ = search.judge("slow")
        assert ruling is Ruling.BETTER
        assert search.history.at(MIDDLE).leader().setting_id != "slow"

    @pytest.mark.parametrize(("code", "expected"), [("hopeless", Ruling.WORSE), ("broken", Ruling.FAILED)])
    def test_a_hopeless_one_costs_one_shorter_trial(self, search, code, expected):
        search.judge("the same")
        ruling, _, trials = search.judge(code)
        assert (ruling, trials) == (expected, 1)
        assert search.history.trials[len(search.history.trials)].budget == MIDDLE
