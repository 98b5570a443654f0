import math
import random
from dataclasses import replace
from functools import partial

import pytest

from benchmarks.replay import replay
from nightloop.config.loop_yaml import Config
from nightloop.config.space import starting_params
from nightloop.models.parse import parse
from nightloop.runs.ledger.records import State
from nightloop.search.design import Design
from nightloop.search.verdicts.equal_tuning import best_of, next_trial, trials_of_arm
from nightloop.search.walk.moves import Moves
from tests.support import stack

RATES = {"train.lr": {"low": 1e-3, "high": 0.1, "log": True}}
BEST_RATES = {1: 0.003, 2: 0.03}
"""By a model's depth. Both start at 0.01."""
DEPTHS = {parse(stack(depth=depth)).id: depth for depth in BEST_RATES}


def bowl(candidate, trial):
    depth = DEPTHS[candidate.setting_id]
    return math.log(candidate.params["train.lr"] / BEST_RATES[depth]) ** 2


def tuned(trials, score=bowl, space=RATES, workers=1, own_params=()):
    config = Config(task={"kind": "lm"}, space=space)
    params = starting_params(config.space) | dict(own_params)
    arms = [Design(parse(stack(depth=depth)), params) for depth in BEST_RATES]
    starts = list(zip("ab", arms, strict=True))
    moves = Moves(config.search.locks, [], context=32)
    *_, history = replay(config, starts, moves, partial(next_trial, trials), score, 99, workers)
    return history, arms


def test_each_arm_finds_its_own_optimum_and_keeps_what_the_space_does_not_name():
    history, arms = tuned(8, own_params={"train.batch": 7})
    for arm, best_rate in zip(arms, BEST_RATES.values(), strict=True):
        assert best_of(history, arm, 8).params == arm.params | {"train.lr": pytest.approx(best_rate, rel=0.3)}
        assert best_of(history, arm, 1) == arm


@pytest.mark.parametrize("seed", range(6))
def test_every_arm_gets_the_same_trials_whatever_fails_and_however_many_workers_there_are(seed):
    unlucky = random.Random(seed).sample(range(1, 9), 5)
    starved, failed = unlucky[:2], unlucky[2:]

    def unreliable(candidate, trial):
        if trial.id in starved:
            return replace(trial, state=State.DONE, score=-1.0, starved=True)
        return None if trial.id in failed else bowl(candidate, trial)

    history, arms = tuned(4, unreliable, workers=1 + seed)
    assert [len(trials_of_arm(history, arm)) for arm in arms] == [4, 4]
    assert all(history.scores(best_of(history, arm, 4).id) for arm in arms)


def test_a_small_space_is_used_up_and_no_point_runs_twice():
    history, arms = tuned(9, space={"train.lr": [0.003, 0.01, 0.03]})
    assert len(history.trials) == len(history.candidates) == 6
    assert [best_of(history, arm, 9).params["train.lr"] for arm in arms] == [0.003, 0.03]


def test_it_ends_on_a_machine_that_spoils_every_trial():
    history, _ = tuned(3, lambda candidate, trial: replace(trial, state=State.FAILED))
    assert len(history.trials) == 6
