import json
import math
from collections import Counter

import numpy as np
import pytest

from nightloop.models.anchors import ANCHORS
from nightloop.models.canonical import canonical, nodes
from nightloop.models.files import load
from nightloop.models.parse import parse
from nightloop.runs.config import Search
from nightloop.runs.records import State
from nightloop.search.edits import domains_around, sites
from nightloop.search.kernel import Kernel, acceptance
from nightloop.search.locks import GROUPS
from nightloop.training.job import Outcome
from tests.fake_search import search
from tests.support import ATTENTION, MLP, make_workspace, stack

SEARCH = Search(temperature=0.5, node_cost=0.3)


def small_space():
    """It has illegal neighbours, several spellings of one model, one-way moves and fields that come and go."""
    start = parse(stack(ATTENTION, MLP, MLP | {"hidden_dim": 64, "layers": [2]}))
    fixed = {site.name: () for site in sites(start)}
    free = {
        "attention.n_heads": (2, 3, 4),
        "attention.n_kv_heads": (None, 1, 2),
        "mlp.hidden_dim": (32, 64),
        "layer_loop.iteration": (1, 2, 3),
        "layer_loop.share_weights": (False, True),
    }
    kernel, states = Kernel(SEARCH, 31, fixed | free), [start]
    for state in states:
        for group in kernel.modes():
            for move in kernel.moves(state, group):
                if (neighbour := kernel.apply(state, move)) and neighbour not in states:
                    states.append(neighbour)
    return kernel, states


def transition_matrix(kernel, states, scores, corrected):
    energies = [kernel.energy(state, score) for state, score in zip(states, scores, strict=True)]
    mixture = 0
    for group, weight in kernel.modes().items():
        step = np.zeros((len(states), len(states)))
        for i, state in enumerate(states):
            for move in kernel.moves(state, group):
                if (proposed := kernel.apply(state, move)) and proposed != state:
                    j, ratio = (
                        states.index(proposed),
                        kernel.hastings_ratio(state, proposed, move, group) if corrected else 1,
                    )
                    step[i, j] += move.probability * acceptance(energies[i], energies[j], ratio)
        step += np.diag(1 - step.sum(axis=1))
        mixture += weight * np.linalg.matrix_power(step, SEARCH.locks.inner_steps if group else 1)
    return mixture / sum(kernel.modes().values())


def test_the_target_is_stationary_and_only_with_the_hastings_ratio():
    kernel, states = small_space()
    assert len(states) > 50
    scores = np.random.default_rng(0).uniform(2, 3, len(states))
    target = np.array(
        [math.exp(-score / 0.5 - 0.3 * nodes(canonical(s))) for s, score in zip(states, scores, strict=True)]
    )
    target /= target.sum()
    assert np.abs(target @ transition_matrix(kernel, states, scores, True) - target).sum() < 1e-12
    assert np.abs(target @ transition_matrix(kernel, states, scores, False) - target).sum() > 1e-3


def test_locked_fields_move_only_inside_their_group():
    llama, kernel = load(ANCHORS["llama"].path), Kernel(Search(), 511, {})

    def chances(group):
        total = Counter()
        for move in kernel.moves(llama, group):
            total[move.site.key] += move.probability
        return total

    assert {"hidden_dim", "act", "norm", "window"} <= set(chances(None))
    assert not {"n_heads", "rope_dim", "d_model", "iteration"} & set(chances(None))
    weights = {"n_heads": 1, "n_kv_heads": 1, "head_dim": 1, "rope_dim": 0.1, "rope_theta": 0.1}
    assert chances("attention.heads") == pytest.approx({key: weight / 3.2 for key, weight in weights.items()})
    assert kernel.moves(load(ANCHORS["rnn"].path), "attention.heads") == []
    assert kernel.modes() == {None: 1.0} | dict.fromkeys(GROUPS, 0.05)


@pytest.mark.parametrize("name", ANCHORS)
def test_every_anchor_has_neighbours_with_a_way_back(name):
    setting = load(ANCHORS[name].path)
    kernel = Kernel(Search(), 511, domains_around(setting))
    steps = ((move, kernel.apply(setting, move)) for move in kernel.moves(setting, None))
    assert any(
        other not in (None, setting) and kernel.hastings_ratio(setting, other, move, None) for move, other in steps
    )


def test_a_value_outside_its_domain_can_be_left():
    setting = parse(stack(ATTENTION, MLP | {"hidden_dim": 77}))
    kernel = Kernel(Search(), 31, domains_around(setting))
    move = next(move for move in kernel.moves(setting, None) if move.site.key == "hidden_dim")
    assert kernel.hastings_ratio(setting, kernel.apply(setting, move), move, None) == pytest.approx(1)


def test_the_walk_climbs_and_trains_nothing_twice(tmp_path):
    wanted = ['"gated": true', '"qk_norm": true', '"tie_embedding": false']

    def three_steps_away(job):
        return Outcome(State.DONE, 3 - 0.3 * sum(feature in json.dumps(job.setting) for feature in wanted))

    history = search(make_workspace(tmp_path, search={"strategy": "mcmc"}), 100, three_steps_away).history
    assert history.scores(history.leader().id)[0] == pytest.approx(2.1)
    walked = [history.candidates[trial.candidate] for trial in history.trials.values() if trial.proposer == "mcmc"]
    assert len({candidate.setting_id for candidate in walked}) == len(walked) > 80
    assert len({json.dumps(candidate.params) for candidate in walked}) == 1


def test_the_walk_never_stands_on_a_failure(tmp_path):
    def biases_diverge(job):
        return Outcome(State.FAILED, reason="diverged") if "bias" in repr(job.setting) else Outcome(State.DONE, 2.0)

    history = search(make_workspace(tmp_path, search={"strategy": "mcmc"}), 40, biases_diverge).history
    assert history.counts[State.FAILED] > 0
    assert all(history.scores(candidate.parent) for candidate in history.candidates.values() if candidate.parent)


def test_parallel_chains_start_from_different_anchors(tmp_path):
    make_workspace(tmp_path, search={"strategy": "mcmc"}, task={"start": ["llama", "gpt2", "mamba"]})
    history = search(tmp_path, 20, workers=5).history
    walked = [candidate for candidate in history.candidates.values() if candidate.proposer == "mcmc"]
    assert {history.lineage(candidate)[0].name for candidate in walked} == {"llama", "gpt2", "mamba"}
