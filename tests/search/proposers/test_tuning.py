"""What `auto` and `optuna` make of a command's space: precision, failures, constraints and imported trials."""

import math
import random
from dataclasses import replace
from itertools import combinations
from statistics import fmean, median

import pytest

from benchmarks.tuning.ours import CODE, TASK
from nightloop.config.loop_yaml import Config
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import ImportedTrial, State
from nightloop.search.design import Design
from nightloop.search.learnt import learnt
from nightloop.search.proposal import Cache, Situation, proposal_of
from nightloop.search.proposers.beliefs import believed_best_first
from nightloop.search.proposers.registry import PROPOSERS
from nightloop.search.walk.moves import Moves

UNIT = {"low": 0.0, "high": 1.0}
learning = pytest.mark.parametrize("name", ["auto", "optuna"])


class Tuner:
    """A search over x, y and z in which one proposer has every turn after the start."""

    def __init__(self, name="auto", space=None, constraints=None, seed=0, start=0.1):
        task = TASK | {"constraints": constraints or {}}
        self.config = Config(task=task, space=space or dict.fromkeys("xyz", UNIT), search={"seed": seed})
        self.start = Design(CODE, {name: dimension.at(start) for name, dimension in self.config.space.items()})
        self.moves = Moves(self.config.search.locks, [self.start], context=0, space=self.config.space)
        self.history = History(objective=self.config.objective)
        self.state = {}
        self.proposer = PROPOSERS[name]

    def situation(self):
        starts = [("start", self.start)]
        return Situation(config=self.config, starts=starts, moves=self.moves, history=self.history, state=self.state)

    def ask(self):
        situation = self.situation()
        is_first = not self.history.trials
        proposal = proposal_of(situation, self.start, "start", "start") if is_first else self.proposer(situation)
        trial = proposal.to_trial(situation)
        self.history.add_proposal(proposal.candidate, trial, None)
        self.state |= situation.state_updates
        return trial, proposal.candidate.params

    def run(self, trials, result):
        """The points that it tries. `result` gives a score, None for a failure, or the finished trial's fields."""
        points = []
        for _ in range(trials):
            trial, params = self.ask()
            fields = result(**params)
            if fields is None:
                fields = {"state": State.FAILED, "at_fault": True}
            elif not isinstance(fields, dict):
                fields = {"score": fields}
            self.history.put_trial(replace(trial, **{"state": State.DONE} | fields))
            points.append(params)
        return points

    @property
    def best(self):
        return self.history.leader().params


def bowl(x, y, z):
    return (x - 0.7123) ** 2 + (y - 0.2871) ** 2 + (z - 0.8642) ** 2


def test_auto_closes_in_on_an_optimum_that_no_coarse_grid_holds():
    tuner = Tuner()
    tuner.run(40, bowl)
    assert math.sqrt(bowl(**tuner.best)) < 0.01


def test_auto_finds_the_best_of_a_mixed_and_conditional_space():
    space = {
        "kind": ["a", "b", "c"],
        "layers": {"low": 1, "high": 9},
        "rate": {"low": 1e-6, "high": 1.0, "log": True},
        "slope": UNIT | {"when": {"kind": "c"}},
    }

    def loss(kind, layers, rate, slope=None):
        own = 1.0 if slope is None else 2 * (slope - 0.8) ** 2
        return own + abs(layers - 7) / 4 + (math.log10(rate) + 2) ** 2 / 4

    tuner = Tuner(space=space)
    tuner.run(40, loss)
    assert loss(**tuner.best) < 0.05


def test_auto_keeps_out_of_a_region_that_fails_and_finds_the_best_at_its_edge():
    tuner = Tuner()
    points = tuner.run(50, lambda x, y, z: None if x > 0.4 else bowl(x, y, z))
    assert bowl(**tuner.best) < bowl(0.33, 0.2871, 0.8642)
    assert fmean(params["x"] > 0.5 for params in points) < 0.25  # by chance 0.5, and by the scores alone nearly all


def test_trials_in_flight_are_not_proposed_again_with_another_last_digit():
    tuner = Tuner()
    tuner.run(8, lambda x, y, z: math.sin(7 * x) + math.cos(9 * y) * z)
    batch = [tuner.ask()[1].values() for _ in range(6)]
    assert min(math.dist(*pair) for pair in combinations(batch, 2)) > 0.03


@learning
@pytest.mark.parametrize("bound", ["max", "min"])
def test_it_learns_the_boundary_of_a_constraint(name, bound):
    sign = 1 if bound == "max" else -1
    tuner = Tuner(name, constraints={"cost": {bound: sign * math.exp(3 * 0.4)}})
    points = tuner.run(60, lambda x, y, z: {"score": bowl(x, y, z), "metrics": {"cost": sign * math.exp(3 * z)}})
    assert 0.3 < tuner.best["z"] <= 0.4
    assert median(params["z"] for params in points[30:]) < 0.45  # the scores alone lead to 0.86


def test_a_candidate_that_keeps_a_noisy_constraint_by_luck_does_not_draw_auto_past_the_boundary():
    rng = random.Random(0)

    def result(x):
        return {"score": -x, "metrics": {"latency": x + rng.gauss(0, 0.03)}}

    tuner = Tuner(space={"x": UNIT}, constraints={"latency": {"max": 0.6}})
    points = tuner.run(45, result)
    assert median(params["x"] for params in points[20:]) == pytest.approx(0.6, abs=0.02)


@learning
def test_it_finds_a_small_feasible_region_far_from_the_best_scores(name):
    def result(x, y, z):
        return {"score": x + y + z, "metrics": {"distance": bowl(x, y, z)}}

    tuner = Tuner(name, constraints={"distance": {"max": 0.1**2}})  # one random point in 240
    tuner.run(50, result)
    assert tuner.history.champion() is not None


@learning
def test_a_metric_that_is_never_reported_stops_no_proposal(name):
    points = Tuner(name, constraints={"cost": {"max": 1}}).run(12, bowl)
    assert len({repr(params) for params in points}) == 12


@learning
@pytest.mark.parametrize("offset", [0, -0.3])
def test_imported_trials_lead_it_to_the_best_region_at_once(name, offset):
    """Even if all their scores are better than any that this search can get."""
    rng = random.Random(0)
    tuner = Tuner(name)
    for number in range(2000):
        params = {name: rng.random() for name in "xyz"}
        score = None if number % 50 == 0 else bowl(**params) + offset
        tuner.history.imported.append(ImportedTrial(key=str(number), source="old.csv", params=params, score=score))
    tuner.run(6, bowl)
    assert math.sqrt(bowl(**tuner.best)) < 0.12  # five random points get there once in 28 times
    assert len(tuner.history.ranked()) == 6


@learning
def test_pruned_trials_guide_it_by_their_estimates(name):
    def result(x, y, z):
        loss = bowl(x, y, z)
        return {"state": State.PRUNED, "estimate": loss} if 0.02 < loss < bowl(0.1, 0.1, 0.1) else loss

    tuner = Tuner(name)
    tuner.run(50, result)
    assert bowl(**tuner.best) < 0.02


def test_the_believed_best_are_truly_better_than_the_best_scorers():
    rng = random.Random(0)
    tuner = Tuner()
    tuner.run(60, lambda x, y, z: 5 + bowl(x, y, z) + rng.gauss(0, 0.05))
    believed = [bowl(**candidate.params) for candidate in believed_best_first(tuner.situation())[:10]]
    best_scorers = [bowl(**candidate.params) for candidate in tuner.history.ranked(top=10)]
    assert fmean(believed) < fmean(best_scorers)


def test_amid_a_round_of_offers_the_beliefs_are_renewed_only_by_a_result():
    tuner = Tuner()
    tuner.run(12, bowl)
    cache = Cache(offers=["a runner-up"])
    first, second = (replace(tuner.situation(), cache=cache) for _ in range(2))
    assert believed_best_first(first) == believed_best_first(second)
    assert ("surrogate" in first.memo, "surrogate" in second.memo) == (True, False)

    [far_ahead] = tuner.run(1, lambda **_: -10.0)
    assert believed_best_first(replace(tuner.situation(), cache=cache))[0].params == far_ahead


def test_what_was_learnt_names_the_bounds_and_the_flat_parameter_and_nothing_else():
    space = {"inner": UNIT, "rising": UNIT, "batch": [8, 2, 4], "flat": UNIT, "word": ["a", "b"]}
    rng = random.Random(0)

    def loss(inner, rising, batch, flat, word):
        return 4 * (inner - 0.4) ** 2 + rising + 2 / batch + {"a": 0.5, "b": 0}[word] + rng.gauss(0, 0.005)

    tuner = Tuner(space=space)
    tuner.run(8, loss)
    assert learnt(tuner.history, tuner.config.space) == []
    tuner.run(42, loss)
    assert learnt(tuner.history, tuner.config.space) == [
        "rising is best at its lower bound, 0.0.",
        "batch is best at its upper bound, 8.",
        "flat has hardly changed the score.",
    ]


@pytest.mark.parametrize("seed", range(4))
def test_nothing_is_learnt_of_a_bound_from_noise(seed):
    rng = random.Random(seed)
    tuner = Tuner(seed=seed)
    tuner.run(30, lambda x, y, z: rng.gauss(0, 1))
    assert not [sentence for sentence in learnt(tuner.history, tuner.config.space) if "bound" in sentence]


def test_a_start_in_the_middle_is_not_tried_again_with_one_more_digit():
    tuner = Tuner(space={"x": {"low": 1e-5, "high": 1e-2, "log": True}}, start=0.5)
    start, *others = (point["x"] for point in tuner.run(4, lambda x: x))
    assert start == 0.000316
    assert [x for x in others if x == pytest.approx(start, rel=0.01)] == []
