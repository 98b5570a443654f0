"""A history with several rungs, against one history for each rung."""

import sqlite3
from dataclasses import replace
from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightloop.errors import InputError
from nightloop.runs.ledger.costs import measured_cost
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.ledger import open_ledger
from nightloop.runs.ledger.records import Candidate, State, Trial
from nightloop.runs.views.leaderboard import Standing, leaderboard

RUNGS = (15, 60, 240)
CANDIDATES = [Candidate(name, name, "", {}, {}, 0, "random", None, "") for name in "abcdef"]
ENDINGS = {
    "done": {},
    "starved": {"starved": True},
    "elsewhere": {"hardware": {"device": "there"}},
    "diverged": {"state": State.FAILED, "score": None, "at_fault": True},
    "lost": {"state": State.FAILED, "score": None},
}
RESULTS = st.tuples(
    st.sampled_from("abcdef"), st.sampled_from(RUNGS), st.integers(0, 40), st.sampled_from(["done"] * 4 + [*ENDINGS])
)


def trials_of(results):
    return [
        replace(Trial(number, name, number, "random", State.DONE, score / 8, budget=rung), **ENDINGS[ending])
        for number, (name, rung, score, ending) in enumerate(results, 1)
    ]


@settings(max_examples=60)
@given(st.lists(RESULTS, max_size=25), st.sampled_from(RUNGS))
def test_each_rung_reads_as_a_search_of_its_own(results, final):
    trials = trials_of(results)
    ladder = History(CANDIDATES, trials, hardware_key="here", final_budget=final)
    rows = leaderboard(ladder)
    scored = [row for row in rows if row.standing is not Standing.STARVED]
    shown = [rung for rung, _ in groupby(row.budget for row in scored)]
    assert shown == sorted(set(shown), key=lambda rung: (rung != final, -rung))
    assert {row.candidate for row in rows} == {trial.candidate for trial in trials if trial.score is not None}
    assert all(row.budget == final for row in rows if row.standing.is_ranked or row.champion)

    for rung in RUNGS:
        alone = History(CANDIDATES, [trial for trial in trials if trial.budget == rung], hardware_key="here")
        view = ladder.at(rung)
        assert (view.ranked(), view.ranked(comparable=False)) == (alone.ranked(), alone.ranked(comparable=False))
        assert (view.champion(), view.spoiled) == (alone.champion(), alone.spoiled)
        here = [(row.candidate, row.score, row.seeds) for row in scored if row.budget == rung]
        assert here == [line for row in leaderboard(alone) if (line := (row.candidate, row.score, row.seeds)) in here]


def test_short_trials_make_no_champion_and_a_failure_at_the_final_budget_shows():
    results = [("a", 15, 8, "done"), ("b", 15, 16, "done"), ("a", 240, 0, "diverged")]
    history = History(CANDIDATES, trials_of(results), final_budget=240)
    assert [row.standing for row in leaderboard(history)] == [Standing.FAILED_AT_FINAL, Standing.OTHER_BUDGET]
    with pytest.raises(InputError, match=r"no candidate has a score at the final budget of 4m\. At 15s, a leads"):
        history.find("champion")


@pytest.mark.parametrize("budget", [None, 15])
def test_the_ledger_takes_a_seed_once_on_each_rung(tmp_path, budget):
    with open_ledger(tmp_path / "ledger.db", create=True) as ledger:
        ledger.add_trial(CANDIDATES[0], Trial(1, "a", 0, "random", budget=budget), None, {})
        ledger.add_trial(CANDIDATES[0], Trial(2, "a", 0, "random", budget=60), None, {})
        with pytest.raises(sqlite3.IntegrityError):
            ledger.add_trial(CANDIDATES[0], Trial(3, "a", 0, "random", budget=budget), None, {})


@pytest.mark.parametrize(
    ("kind", "is_timed", "budget", "seconds", "at_16_times"),
    [
        ("lm", True, 10, 10.1, 160 + 2.1),
        ("lm", False, 1000, 5, 80 + 2),
        ("command", True, 10, 14, 160 + 6),  # its imports do not grow with the budget
        ("command", True, 10, 5, 80 + 2),
    ],
)
def test_the_cost_of_a_long_trial_follows_from_short_ones(kind, is_timed, budget, seconds, at_16_times):
    trial = Trial(1, "a", 0, "random", State.DONE, 1.0, seconds=seconds, started=1, ended=3 + seconds, budget=budget)
    cost = measured_cost(History(CANDIDATES, [trial], kind=kind), is_timed)
    assert cost.seconds_for(16 * budget) == pytest.approx(at_16_times)
