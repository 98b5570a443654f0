"""The rungs and the shares that a night affords."""

import math
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nightloop.config.budget import Budget
from nightloop.search.ladder.plan import Plan, full_ladder

FOUR_MINUTES = Budget(trial=15, final=240)


def plan(finals, budget=FOUR_MINUTES, workers=1):
    return Plan(budget=budget, seconds=finals * budget.final, trials=math.inf, workers=workers, cost=float)


@given(short=st.integers(1, 10**6), ratio=st.floats(1.01, 5000))
def test_rungs_rise_from_the_short_budget_to_the_final_one_in_whole_steps(short, ratio):
    final = math.ceil(short * ratio)
    rungs = full_ladder(Budget(tokens=short, final_tokens=final))
    assert (rungs[0], rungs[-1]) == (short, final)
    assert all(1 < above / below <= 9 and above % 1 == 0 for below, above in pairwise(rungs))


@pytest.mark.parametrize(("finals", "rungs"), [(1, [1, 4, 256]), (5, [1, 4, 16, 256]), (40, [1, 4, 16, 64, 256])])
def test_a_shorter_night_has_fewer_rungs(finals, rungs):
    assert plan(finals, Budget(trial=1, final=256)).rungs == rungs


@given(finals=st.floats(4, 2000))
def test_the_expected_trials_and_the_reserve_fill_the_night(finals):
    night = plan(finals)
    planned = sum(rung * count for rung, count in night.expected_trials().items()) / 240
    assert planned + (night.reserve if night.holds_tests else 0) == pytest.approx(finals, abs=0.7)


def test_it_says_whether_the_night_holds_a_test():
    assert "54 at 15s, 8 at 1m and 3 at 4m. Up to 7 more at 4m are kept" in plan(15.5).describe()
    assert "no room for a test" in plan(7).describe()
    assert "a limit 2 times as large" in plan(7).describe()
    assert "no room for a test" in plan(64, workers=32).describe()


def test_a_night_of_two_final_trials_has_no_middle_rung():
    assert plan(2).rungs == [15, 240]
