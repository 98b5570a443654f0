import json
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightloop.config.loop_yaml import Locks
from nightloop.config.space import starting_params
from nightloop.errors import InputError
from nightloop.models.anchors import ANCHORS
from nightloop.models.files import load
from nightloop.models.parse import parse
from nightloop.models.specs.frame import WIRING
from nightloop.orchestrator.engine.plan import search_plan
from nightloop.runs.workspace import Workspace
from nightloop.search.design import Design
from nightloop.search.walk.distributions import chooser
from nightloop.search.walk.metropolis import Kernel
from nightloop.search.walk.moves import Moves
from nightloop.search.walk.names import FIELDS, STRUCTURES
from tests.support import ATTENTION, MLP, make_workspace, stack

pytestmark = pytest.mark.slow

LARVA = {name: field.default for name, field in WIRING.items()}
STARTS = {name: Design(load(anchor.path), starting_params({})) for name, anchor in ANCHORS.items()}


def drawn(moves, design, mode, draws, seed=0):
    choose = chooser(random.Random(seed))
    return [move for _ in range(draws) if (move := moves.propose(design, mode, choose))]


def reversible(moves, move, mode):
    return Kernel(moves, 1, 0).hastings_ratio(move, mode) > 0


@pytest.mark.parametrize("name", ANCHORS)
def test_every_anchor_has_neighbours_and_nearly_every_move_a_way_back(name):
    moves = Moves(Locks(builtin=False), [STARTS[name]], 511, wiring=LARVA)
    legal = drawn(moves, STARTS[name], None, 60)
    assert len({move.target for move in legal}) >= 15
    assert all(moves.chance(move.name, move.source, move.target, None) > 0 for move in legal)
    assert sum(reversible(moves, move, None) for move in legal) >= 0.8 * len(legal)


def test_reversible_moves_reach_every_field_and_structure():
    moves = Moves(Locks(builtin=False), STARTS.values(), 511, wiring=LARVA)
    rng = random.Random(0)
    missing = {*STRUCTURES, *(name for name in FIELDS if len(FIELDS[name].domain) > 1)}
    choose = chooser(rng)

    def has_a_missing_field(design):
        return any(f"{item.type}." in str(missing) for item in design.setting.items)

    for _ in range(400):
        hopeful = [start for start in STARTS.values() if has_a_missing_field(start)]
        design = rng.choice(hopeful or list(STARTS.values()))
        for _ in range(8):
            wanted = sorted(missing & set(moves.names(design, None).values))
            if "mt_attention.polarity_rank" in wanted:
                wanted.append("mt_attention.polarity")  # which it depends on
            pick = iter([rng.choice(wanted)] if wanted else [])
            move = moves.propose(design, None, lambda *options, pick=pick: next(pick, None) or choose(*options))
            if move and reversible(moves, move, None):
                missing.discard(move.name)
                design = move.target
        if not missing:
            break
    assert not missing


@settings(max_examples=6)
@given(st.sampled_from(["llama", "rnn", "mixtral"]), st.integers(0, 999))
def test_a_moves_stated_chance_is_how_often_it_is_drawn(name, seed):
    locks = Locks(builtin=False, domains={"*": "fixed", "*.type": "free", "*.iteration": "free", "*.cells": "free"})
    moves = Moves(locks, [STARTS[name]], 511)
    draws = 1000
    counts = Counter((move.name, move.target) for move in drawn(moves, STARTS[name], None, draws, seed))
    for (edited, target), count in counts.most_common(5):
        expected = draws * moves.chance(edited, STARTS[name], target, None)
        assert abs(count - expected) < 4.5 * expected**0.5


@pytest.mark.parametrize("wiring", [None, LARVA, LARVA | {"mushroom_cells": [124, 2597, 48]}])
def test_the_walk_mixes_in_mt_lnns_parts_and_with_wiring_a_flys(wiring):
    free = dict.fromkeys(["A.type", "M.type", "operation.type", "*.loops", "*.brain", "*.workspace"], "free")
    locks = Locks(builtin=False, domains={"*": "fixed", "connectome.rank": [128], **free})
    moves = Moves(locks, [STARTS["llama"]], 511, wiring=wiring)
    legal = [move for move in drawn(moves, STARTS["llama"], None, 400) if reversible(moves, move, None)]
    reached = {item.type for move in legal for item in move.target.setting.items}
    fly = {"mushroom_body", "brain", "connectome"}
    assert reached >= {"mt_attention", "mt_lnn", "workspace", "coherence"}
    assert reached & fly == (fly if wiring else set())


def test_locked_fields_move_only_inside_their_group():
    llama = STARTS["llama"]
    moves = Moves(Locks(), STARTS.values(), 511)
    free = set(moves.names(llama, None).values)
    assert {"mlp.hidden_dim", "root.act", "A.type", "attention.window"} <= free
    assert not free & {"attention.n_heads", "attention.rope_dim", "root.d_model", "layer_loop.iteration"}
    inside = moves.names(llama, "attention.heads")
    weights = {"n_heads": 1, "n_kv_heads": 1, "head_dim": 1, "rope_dim": 0.1, "rope_theta": 0.1}
    assert dict(zip(inside.values, inside.weights, strict=True)) == {f"attention.{k}": w for k, w in weights.items()}
    assert drawn(moves, STARTS["rnn"], "attention.heads", 20) == []
    assert moves.modes.chance("attention.heads") == pytest.approx(0.1 * moves.modes.chance(None))


def test_a_start_value_outside_its_domain_can_be_left_and_come_back_to():
    start = Design(parse(stack(ATTENTION, MLP | {"hidden_dim": 77})), starting_params({}))
    moves = Moves(Locks(domains={"*": "fixed", "mlp.hidden_dim": [32, 64]}), [start], 31)
    legal = drawn(moves, start, None, 20)
    assert {move.target.setting.items[1].values["hidden_dim"] for move in legal} == {32, 64}
    assert all(Kernel(moves, 1, 0).hastings_ratio(move, None) == pytest.approx(1) for move in legal)


def moves_of(folder, locks):
    make_workspace(folder)
    with (folder / "loop.yaml").open("a") as file:
        file.write(f"search:\n  locks: {locks}\n")
    return search_plan(Workspace(folder)).moves


def test_the_users_groups_and_domains_are_read_however_they_are_typed(tmp_path):
    clean = "{groups: {g: {members: [root.d_model, mlp.hidden_dim]}}, domains: {root.d_model: [32, 48], A.type: fixed}}"
    typed = "{Groups: {g: [D_Model, MLP.hidden_dim]}, domains: {d_model: ['32', 48, 48], a.type: Fixed}}"
    expected = moves_of(tmp_path / "a", clean)
    moves = moves_of(tmp_path / "b", typed)
    assert (moves.groups, moves.domains) == (expected.groups, expected.domains)
    assert moves.groups["g"].members == ("root.d_model", "mlp.hidden_dim")
    assert moves.domains.values["root.d_model"] == (32, 48)


@pytest.mark.parametrize(
    ("locks", "message"),
    [
        ({"groups": {"g": ["n_heads"]}}, "names nothing that the walk edits. Write attention.n_heads or"),
        ({"groups": {"g": {"members": ["d_model"], "weak_lock": ["rooter*"]}}}, r"weak_lock\[0\]: 'rooter\*' names no"),
        ({"groups": {"g": []}}, "groups.g"),
        ({"groups": {"g": ["train.lr"]}}, "the walk has no values for train.lr"),
        ({"domains": {"d_modle": [64]}}, "names nothing that the walk edits. Did you mean d_model"),
        ({"domains": {"d_model": []}}, "no values are listed"),
        ({"domains": {"d_model": ["wide"]}}, "domains.d_model: .*wide"),
        ({"domains": {"train.batch": [0]}}, "domains.train.batch"),
        ({"domains": {"A.override": [1]}}, "takes no list"),
        ({"domains": {"M.type": ["mlp", "mushroom_body"]}}, "nightloop connectome get larva"),
    ],
)
def test_a_group_or_domain_that_names_nothing_is_an_error(tmp_path, locks, message):
    with pytest.raises(InputError, match=rf"loop\.yaml:\d+: search\.locks.*{message}"):
        moves_of(tmp_path, json.dumps(locks))
