"""The contract that every proposer keeps. A new one is tested here as soon as it is in `PROPOSERS`."""

import json
import math
import random
from dataclasses import replace

import pytest

from benchmarks.replay import replay
from nightloop.config.objective import Objective
from nightloop.config.space import is_among
from nightloop.orchestrator.engine.plan import search_plan
from nightloop.runs.workspace import Workspace
from nightloop.search.proposal import Cache, proposal_of
from nightloop.search.proposers.registry import PROPOSERS
from tests.fake_search import search, story
from tests.support import history_of, make_project, make_workspace

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("name", PROPOSERS)]

TRIALS = 16
SMALL_SPACE = {"a": [1, 2, 3], "b": ["x", "y"], "c": {"values": [0, False], "when": {"b": "y"}}}
SMALL_SPACE_POINTS = 9
MIXED_SPACE = {
    "rate": {"low": 1e-5, "high": 0.1, "log": True},
    "shift": {"low": -2.0, "high": -1.0},
    "layers": {"low": 1, "high": 4},
    "width": {"low": 16, "high": 64, "step": 16},
    "fixed": [7],
    "shape": [[1, 2], "flat", True],
    "slope": {"low": 0.0, "high": 1.0, "when": {"shape": "flat"}},
}


def run_alone(folder, name, space, score, *, trials=TRIALS, workers=1, seed=0, maximize=False, proposer=None):
    """Returns the history of a command's search in which, after the start, only this proposer has turns.

    The temperature is so high that a walk goes everywhere.
    """
    keys = {"strategy": name, "seed": seed, "temperature": 99}
    plan = search_plan(Workspace(make_project(folder, "", committed=False, space=space, search=keys)))
    proposer = proposer or PROPOSERS[name]

    def propose(situation):
        if not situation.history.trials:
            return proposal_of(situation, plan.starts[0][1], "start", "start")
        return proposer(situation)

    objective = Objective(metric="score", maximize=maximize)
    config = plan.workspace.config
    *_, history = replay(config, plan.starts, plan.moves, propose, score, trials, workers, objective)
    return history


def bowl(candidate, trial):
    return math.log(candidate.params["rate"] / 0.01) ** 2 + candidate.params["layers"]


def tried(history):
    return [trial.candidate for trial in history.trials.values()]


def assert_in_mixed_space(params):
    assert params.keys() - {"slope"} == MIXED_SPACE.keys() - {"slope"}
    assert 1e-5 <= params["rate"] <= 0.1
    assert -2 <= params["shift"] <= -1
    assert is_among(params["layers"], [1, 2, 3, 4])
    assert is_among(params["width"], [16, 32, 48, 64])
    assert is_among(params["fixed"], [7])
    assert is_among(params["shape"], MIXED_SPACE["shape"])
    assert ("slope" in params) == (params["shape"] == "flat")
    assert 0 <= params.get("slope", 0) <= 1


def test_loop_yaml_accepts_its_name(tmp_path, name):
    workspace = Workspace(make_workspace(tmp_path, search={"strategy": name}))
    assert workspace.config.search.strategy == name


@pytest.mark.parametrize("workers", [1, 6])
def test_each_candidate_is_new_and_in_the_space_and_says_where_it_came_from(tmp_path, name, workers):
    history = run_alone(tmp_path, name, MIXED_SPACE, bowl, workers=workers)
    assert len(set(tried(history))) == TRIALS
    _, *proposed = history.candidates.values()
    for candidate in proposed:
        assert_in_mixed_space(candidate.params)
        assert candidate.parent in history.candidates
        assert candidate.edit


def test_it_tries_each_point_of_a_small_space_once_and_then_has_nothing_new(tmp_path, name):
    def score(candidate, trial):
        fails = candidate.params == {"a": 3, "b": "x"}
        return None if fails else candidate.params["a"]

    history = run_alone(tmp_path, name, SMALL_SPACE, score, trials=99, workers=2)
    assert len(history.trials) == len(history.candidates) == SMALL_SPACE_POINTS
    for candidate in history.candidates.values():
        assert ("c" in candidate.params) == (candidate.params["b"] == "y")


@pytest.mark.parametrize("space", [{}, {"only": [1]}], ids=["no parameter", "one value"])
def test_it_proposes_nothing_where_there_is_no_choice(tmp_path, name, space):
    history = run_alone(tmp_path, name, space, lambda candidate, trial: 1.0)
    assert len(history.trials) == 1


def test_it_changes_nothing_that_it_is_given_and_answers_the_same_when_asked_again(tmp_path, name):
    def contents(situation):
        history = situation.history
        return repr((history.trials, history.candidates, history.verdicts, situation.state, situation.starts))

    def asked_twice(situation):
        before = contents(situation)
        twin = replace(situation, state_updates={}, cache=Cache())
        proposal = PROPOSERS[name](situation)
        assert contents(situation) == before
        assert PROPOSERS[name](twin) == proposal
        assert json.dumps(twin.state_updates, allow_nan=False) == json.dumps(situation.state_updates)
        return proposal

    history = run_alone(tmp_path, name, MIXED_SPACE, bowl, workers=2, proposer=asked_twice)
    assert len(history.trials) == TRIALS


def test_maximising_a_score_is_minimising_its_negative(tmp_path, name):
    lowered = run_alone(tmp_path, name, MIXED_SPACE, bowl)
    raised = run_alone(tmp_path, name, MIXED_SPACE, lambda *arguments: -bowl(*arguments), maximize=True)
    assert tried(raised) == tried(lowered)


AWKWARD_SCORES = {
    "all zero": lambda candidate, trial: 0.0,
    "only the start scores": lambda candidate, trial: 1.0 if trial.id == 1 else None,
    "every third fails": lambda candidate, trial: bowl(candidate, trial) if trial.id % 3 else None,
    "one is enormous": lambda candidate, trial: 1e30 if trial.id == 3 else bowl(candidate, trial),
    "tiny and of either sign": lambda candidate, trial: random.Random(trial.id).gauss(0, 1e-12),
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("scores", AWKWARD_SCORES)
def test_it_goes_on_whatever_the_scores(tmp_path, name, scores):
    history = run_alone(tmp_path, name, MIXED_SPACE, AWKWARD_SCORES[scores], trials=10)
    assert len(set(tried(history))) == 10


def test_killed_after_every_trial_it_proposes_what_it_would_have_proposed(tmp_path, name):
    """So all that it remembers is in the ledger. This search is over a language model, on the real engine."""
    keys = {"strategy": name}
    unbroken = search(make_workspace(tmp_path / "unbroken", search=keys), trials=10).history
    killed = make_workspace(tmp_path / "killed", search=keys)
    for _ in range(10):
        search(killed, trials=10, turns=2)
    assert story(history_of(killed)) == story(unbroken)


def test_after_the_space_is_edited_it_keeps_to_the_new_one(tmp_path, name):
    """What was tried under the earlier space is still in the history."""
    earlier_space = {"train.lr": {"low": 0.001, "high": 0.1, "log": True}, "train.batch": [1, 2]}
    later_space = {"train.lr": {"low": 0.2, "high": 0.4}, "train.batch": [4, 8]}
    earlier = search(make_workspace(tmp_path, space=earlier_space, search={"strategy": name}), trials=8).history
    later = search(make_workspace(tmp_path, space=later_space, search={"strategy": name}), trials=16).history
    new = [candidate for candidate in later.candidates.values() if candidate.id not in earlier.candidates]
    assert any(candidate.proposer != "start" for candidate in new)
    for candidate in new:
        assert 0.2 <= candidate.params["train.lr"] <= 0.4
        assert candidate.params["train.batch"] in (4, 8)
