import json
import random
import re
from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest
import scipy.stats
from hypothesis import assume, given
from hypothesis import strategies as st

from benchmarks.verdicts import simulate
from nightloop.runs.ledger.records import CONFIRMING, Ruling, State
from nightloop.runs.views.leaderboard import Standing, leaderboard
from nightloop.search.verdicts.evidence import EFFECTS, MODERATED_EFFECTS, PLAIN_SHARE, Prior, evidence
from nightloop.training.job import Outcome
from tests.fake_search import search, story
from tests.search.verdicts.simulated import Simulated
from tests.support import history_of, make_workspace

RATES = {"space": {"train.lr": [0.01, 0.02]}, "search": {"strategy": "grid"}}
"""The start candidate, and then one challenger."""


def scripted(first, challenger):
    def formula(job):
        score = (first if job.params["train.lr"] == 0.01 else challenger)(job.seed)
        noise = random.Random(f"{job.params} {job.seed}").gauss(0, 0.01)
        return Outcome(State.FAILED, reason="diverged") if score is None else Outcome(State.DONE, score + noise)

    return formula


@given(st.lists(st.floats(-3, 3), min_size=2, max_size=16))
def test_the_evidence_is_the_likelihood_ratio_of_the_t_statistic(gains):
    assume(np.std(gains) > 0.1)
    t = scipy.stats.ttest_1samp(gains, 0).statistic
    n = len(gains)
    assume(t > -1)  # further out scipy's own density loses its digits
    ratios = [w * scipy.stats.nct.pdf(t, n - 1, d * n**0.5) / scipy.stats.t.pdf(t, n - 1) for d, w in EFFECTS.items()]
    assert evidence(gains) == pytest.approx(sum(ratios), rel=1e-3, abs=1e-6)


@given(st.lists(st.floats(-1, 3), min_size=2, max_size=16), st.floats(0.6, 3), st.integers(1, 4))
def test_with_a_prior_it_is_that_of_the_moderated_t_statistic(gains, deviation, degrees):
    n = len(gains)
    total_degrees = n - 1 + degrees
    variance = (n * np.var(gains) + degrees * deviation**2) / total_degrees
    t = np.mean(gains) / (variance / n) ** 0.5
    assume(t > -1 and any(gains))
    densities = [w * scipy.stats.nct.pdf(t, total_degrees, d * n**0.5) for d, w in MODERATED_EFFECTS.items()]
    moderated = sum(densities) / scipy.stats.t.pdf(t, total_degrees)
    expected = PLAIN_SHARE * evidence(gains) + (1 - PLAIN_SHARE) * moderated
    assert evidence(gains, Prior(deviation, degrees)) == pytest.approx(expected, rel=1e-3, abs=1e-6)


def test_the_prior_does_not_help_gains_that_are_out_of_all_proportion_to_it():
    prior = Prior(deviation=1, degrees=4)
    assert evidence([2, 4, 3], prior) > 40 > evidence([8, 16, 12], prior)


def test_a_machine_that_has_got_faster_since_the_champion_ran_promotes_nobody():
    for seed in range(10):
        search = Simulated(lambda _, trial, luck: luck - 30 * (trial.id > 3), tuner="none", seed=seed)
        search.run(stop_at=1)
        search.judge("first")
        assert search.judge("second")[0] is not Ruling.BETTER


def test_a_challenger_that_is_only_far_noisier_gains_nothing_from_the_others_steadiness():
    def score(candidate, trial, luck):
        if candidate.setting_id == "wild":
            return -9 + 10 * (-1 if trial.proposer == "submit" else luck)
        return luck - 9 * (candidate.setting_id == "better")

    wins = 0
    for seed in range(100):
        search = Simulated(score, tuner="none", seed=seed)
        search.run(stop_at=1)
        search.judge("better")
        wins += search.judge("wild")[0] is Ruling.BETTER
    assert wins <= 3


def test_each_test_spends_its_share_of_five_percent_and_a_new_champion_begins_anew(tmp_path):
    """Four challengers are lucky on the seeds that pick them. The fifth is better."""

    def score(job):
        batch = job.params["train.batch"]
        luck = random.Random(f"{batch} {job.seed}").gauss(0, 0.01)
        level = {2: 2.0, 7: 1.5}.get(batch, 1.0 if job.seed < 3 else 2.5)
        return Outcome(State.DONE, level + luck)

    for batches in ([2, 3, 4, 5, 6], [2, 7]):
        make_workspace(tmp_path, space={"train.batch": batches}, search={"strategy": "grid"})
        history = search(tmp_path, formula=score).history
    reign = [verdict for verdict in history.verdicts if verdict.champion == history.verdicts[0].challenger]
    bars = [int(re.search(r"it needed (\d+) to 1", verdict.reason)[1]) for verdict in reign]
    assert bars == [40, 120, 240, 400, 600]
    assert sum(1 / bar for bar in bars) < 0.05

    won = reign[-1]
    assert won.ruling is Ruling.BETTER
    assert int(re.search(r"real gain is ([\d,]+)", won.reason)[1].replace(",", "")) >= 600
    assert history.challengers_met == 0


def test_a_commands_gain_is_found_under_seeds_that_move_every_score():
    results = [simulate("Command, shared", 4.0, seed) for seed in range(30)]
    assert fmean(result.behind == 0 for result in results) >= 0.7  # it is under 0.5 without pairing by seed


def test_simulated_searches_seldom_promote_luck_and_seldom_miss_a_gain():
    """A sample of `benchmarks.verdicts`, with room for its smallness."""
    noises = ["Gaussian", "Heavy-tailed", "Drifting", "Unequal"]
    equal, better = ([simulate(noise, gain, seed) for noise in noises for seed in range(15)] for gain in ("equal", 4.0))
    assert fmean(result.promotions > 0 for result in equal) <= 0.05
    assert fmean(result.keep_if_better for result in equal) > 0.9
    assert fmean(result.behind == 0 for result in better) >= 0.9
    assert max(result.reruns for result in equal + better) <= 200 / 2


def test_a_better_challenger_wins_on_seeds_that_are_new_to_it(tmp_path, cli):
    history = search(make_workspace(tmp_path, **RATES), formula=scripted(lambda _: 2.0, lambda _: 1.8)).history
    first, won = history.verdicts
    assert (first.ruling, won.ruling, history.promotions) == (Ruling.FIRST, Ruling.BETTER, 1)
    paired = [trial for trial in history.trials.values() if trial.proposer == "verdict"]
    *borrowed, side_by_side = won.seeds
    assert [trial.seed for trial in paired] == [*borrowed, side_by_side, side_by_side]
    assert not set(won.seeds) & {trial.seed for trial in history.trials_of(won.challenger) if trial.id < paired[0].id}
    assert f"replaces tiny: {won.reason}" in cli(tmp_path, "verdicts")
    assert json.loads(cli(tmp_path, "show", "champion", "--json"))["verdicts"][0]["reason"] == won.reason

    champion, former = leaderboard(history)
    fresh = [trial.score for trial in history.trials.values() if trial.id > won.trials]
    assert (champion.standing, champion.score, champion.seeds) == (Standing.CHAMPION, fmean(fresh), 3)
    assert former.standing is Standing.FORMER


def test_a_challenger_that_is_lucky_on_the_seeds_that_picked_it_is_held_off(tmp_path):
    lucky = scripted(lambda _: 2.0, lambda seed: 2.1 if seed else 1.0)
    history = search(make_workspace(tmp_path, target=1.9, **RATES), formula=lucky).history
    champion, held_off = leaderboard(history)
    assert (champion.name, held_off.standing, history.promotions) == ("tiny", Standing.HELD_OFF, 0)
    assert held_off.score < champion.score
    assert "behind by" in history.verdicts[-1].reason


def test_a_lucky_first_champion_does_not_reach_the_target(tmp_path):
    make_workspace(tmp_path, target=1.9, **RATES)
    engine = search(tmp_path, formula=scripted(lambda seed: 2.0 if seed else 0.5, lambda _: 2.5))
    assert engine.stop_reason() == "the proposers have nothing new to try"
    engine = search(make_workspace(tmp_path, target=2.1, **RATES))
    assert engine.stop_reason() == "the target of 2.1 is reached"


def test_a_challenger_that_fails_loses_and_a_champion_that_keeps_failing_is_replaced(tmp_path):
    brittle = scripted(lambda _: 2.0, lambda seed: 1.0 if seed < 4 else None)
    lost = search(make_workspace(tmp_path / "a", **RATES), formula=brittle).history.verdicts[-1]
    assert (lost.ruling, lost.reason) == (Ruling.FAILED, "it failed on seed 4: diverged")
    fluke = scripted(lambda seed: None if seed else 1.0, lambda _: 2.0)
    won = search(make_workspace(tmp_path / "b", **RATES), formula=fluke).history.verdicts[-1]
    assert (won.ruling, won.reason[:24]) == (Ruling.BETTER, "the champion failed on 6")


def test_trials_are_kept_for_a_closing_verdict_and_a_late_leader_is_unconfirmed(tmp_path, cli):
    def ever_better(job):
        return Outcome(State.DONE, 3 - job.params["train.batch"] / 20 + random.Random(repr(job)).gauss(0, 0.01))

    make_workspace(tmp_path, space={"train.batch": {"low": 2, "high": 99}}, search={"strategy": "grid"})
    history = search(tmp_path, 48, ever_better).history
    assert history.champion().params["train.batch"] >= 32
    assert sum(history.trials_by_proposer[name] for name in CONFIRMING) <= 16
    search(tmp_path, formula=ever_better, turns=6)
    assert "(unconfirmed leader)" in cli(tmp_path, "status")


def test_a_kill_at_any_point_of_a_verdict_resumes_exactly(tmp_path):
    close = scripted(lambda _: 2.0, lambda _: 1.98)
    unbroken = search(make_workspace(tmp_path / "a", **RATES), formula=close).history
    folder = make_workspace(tmp_path / "b", **RATES)
    open_at = 0
    for _ in unbroken.trials:
        if search(folder, formula=close, turns=2).history.open_verdict:
            open_at += 1
    assert open_at >= 6
    assert (story(history_of(folder)), history_of(folder).verdicts) == (story(unbroken), unbroken.verdicts)


def test_after_a_move_to_slower_hardware_old_scores_are_not_ranked_with_new(tmp_path):
    space = {"train.lr": {"low": 0.001, "high": 0.1}}
    make_workspace(tmp_path, budget={"tokens": None, "trial": "1s"}, space=space, search={"strategy": "random"})
    fast = scripted(lambda _: 2.0, lambda _: 2.1)
    search(tmp_path, 8, fast)
    history = search(tmp_path, 14, lambda job: replace(fast(job), score=fast(job).score + 1), device="pebbles").history
    rows = leaderboard(history)
    here = [row for row in rows if row.standing is not Standing.OTHER_HARDWARE]
    assert (rows[0].name, history.trials_by_proposer["moved"], history.promotions) == ("tiny", 3, 0)
    assert rows[: len(here)] == here != rows
    assert min(row.score for row in here) > 2.9
