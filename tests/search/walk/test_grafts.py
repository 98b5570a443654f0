import random

import pytest

from nightloop.config.constraints import Constraint
from nightloop.config.loop_yaml import Locks
from nightloop.models.anchors import ANCHORS
from nightloop.models.files import load
from nightloop.models.parse import parse
from nightloop.models.size import size
from nightloop.search.design import Design
from nightloop.search.proposers.features import setting_features
from nightloop.search.walk.grafts import additions, differences, graft
from nightloop.search.walk.leaps import fitted, leap
from nightloop.search.walk.moves import Moves
from nightloop.search.walk.wording import setting_edit
from tests.support import ATTENTION, MLP, stack

SETTINGS = {name: load(anchor.path) for name, anchor in ANCHORS.items()}
STRONG = [name for name, anchor in ANCHORS.items() if anchor.group == "strong"]
LLAMA = SETTINGS["llama"]


def moves_from(*starts, domains=None, **options):
    return Moves(Locks(domains=domains or {}), [Design(start, {}) for start in starts], 511, **options)


def with_everything(moves, host, donor):
    return graft(moves, host, donor, differences(moves, host, donor))


@pytest.mark.parametrize("donor", ["gpt2", "mistral", "looped", "mixtral", "mamba", "llama-mhc", "over-encoding"])
def test_taking_every_difference_gives_the_donor_and_the_way_back_gives_the_host(donor):
    moves = moves_from(LLAMA, SETTINGS[donor])
    assert with_everything(moves, LLAMA, SETTINGS[donor]) == SETTINGS[donor]
    assert with_everything(moves, SETTINGS[donor], LLAMA) == LLAMA


@pytest.mark.parametrize("donor", STRONG)
def test_every_value_of_a_strong_anchor_can_be_grafted_where_it_is_no_start(donor):
    moves = moves_from(LLAMA)
    assert differences(moves, with_everything(moves, LLAMA, SETTINGS[donor]), SETTINGS[donor]) == []


@pytest.mark.parametrize("host", ["rnn", "mamba", "kimi-linear"])
def test_recall_and_its_memory_go_to_another_family_whose_layers_stay(host):
    host = SETTINGS[host]
    donor = SETTINGS["recall-small"]
    moves = moves_from(host)
    grafted = graft(moves, host, donor, reversed(additions(moves, host, donor)))  # the memory needs recall first
    assert grafted.root["recall"] == donor.root["recall"] > 0
    assert grafted.root["memory_rows"] == donor.root["memory_rows"] > 0
    assert grafted.root["act"] == host.root["act"]
    assert [item.type for item in grafted.items] == [item.type for item in host.items]


def test_a_graft_of_the_depth_adds_the_hosts_own_layers():
    host = parse(stack(ATTENTION, MLP, depth=1))
    donor = parse(stack({"type": "mamba"}, MLP, depth=3))
    assert graft(moves_from(host, donor), host, donor, ["layer_loop.iteration"]) == parse(stack(depth=3))


def test_a_graft_keeps_to_the_users_domains():
    moves = moves_from(LLAMA, domains={"*": "fixed", "smear": "free", "bigram_buckets": [0, 1024]})
    assert setting_edit(LLAMA, with_everything(moves, LLAMA, SETTINGS["pg-bigram-smear"])) == ["smear false -> true"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("root.recall", 4),
        ("root.act", "relu2"),
        ("attention.value_embedding", True),
        ("lm_head.soft_cap", 15.0),
    ],
)
def test_one_move_reaches_a_mechanism_and_the_surrogate_sees_it(name, value):
    moves = moves_from(LLAMA)
    [site] = moves.sites(LLAMA)[name]
    assert site.distribution.chance(value) > 0
    new_features = setting_features(moves.edited(site, value), 511).keys() - setting_features(LLAMA, 511).keys()
    assert any(feature.startswith(name) for feature in new_features)


def test_leaps_change_several_sizes_or_several_names_of_a_group_at_once():
    moves = moves_from(LLAMA)
    start = Design(LLAMA, {})
    rng = random.Random(0)
    edited = [moves.changed(start, leap(moves, start, rng)) for _ in range(40)]
    assert any(names >= {"root.d_model", "mlp.hidden_dim"} for names in edited)
    assert any(names >= {"attention.n_heads", "attention.head_dim"} for names in edited)
    assert not any("root.act" in names for names in edited)


@pytest.mark.parametrize("bounds", [{"max": 200_000}, {"min": 3_000_000}])
def test_a_design_far_outside_the_constraints_is_brought_within_them(bounds):
    constraint = Constraint(metric="parameters", **bounds)
    moves = moves_from(LLAMA, constraints=[constraint])
    designs = [fitted(moves, Design(LLAMA, {}), random.Random(seed)) for seed in range(6)]
    assert not constraint.is_kept_by(size(LLAMA, 511).parameters)
    assert sum(constraint.is_kept_by(size(design.setting, 511).parameters) for design in designs) >= 3
