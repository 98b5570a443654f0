import random

import pytest

from nightloop.config.loop_yaml import Locks
from nightloop.models.anchors import ANCHORS
from nightloop.models.files import load
from nightloop.models.parse import parse
from nightloop.search.design import Design
from nightloop.search.walk.distributions import chooser
from nightloop.search.walk.moves import Moves
from nightloop.search.walk.wording import setting_edit
from tests.support import ATTENTION, MLP, stack


def anchor(name):
    return load(ANCHORS[name].path)


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        ("llama", "llama", []),
        ("llama", "mistral", ["attention.n_kv_heads default -> 2", "attention.window 0 -> 128"]),
        ("llama", "looped", ["layer_loop.share_weights false -> true"]),
        (
            "llama",
            "llama-shared",
            ["layer_loop.iteration 4 -> 6", "share.attn_weights [] -> [[1,3,5]]", "share.mlp_weights [] -> [[2,4,6]]"],
        ),
        (
            "rnn",
            "llama",
            [
                "act tanh -> silu",
                "forward.loops without elman as loop 1",
                "forward.loops with 4 layers of attention(n_heads=4) and mlp(hidden_dim=384, gated=true) as loop 1",
            ],
        ),
    ],
)
def test_the_words_between_two_anchors(before, after, words):
    assert setting_edit(anchor(before), anchor(after)) == words


def test_what_merely_follows_an_edit_is_not_named():
    narrow = parse(stack(ATTENTION, MLP, d_model=64))
    assert setting_edit(parse(stack(ATTENTION, MLP, d_model=96)), narrow) == ["d_model 96 -> 64"]


def test_a_norm_that_changes_in_both_slots_is_named_once():
    assert setting_edit(parse(stack()), parse(stack(norm="post_rms_norm"))) == ["norm pre_rms_norm -> post_rms_norm"]


def test_an_edit_of_some_layers_names_them():
    windowed = ATTENTION | {"window": 32, "layers": [1, 3]}
    before = parse(stack(ATTENTION, MLP, depth=2))
    after = parse(stack(ATTENTION, windowed, MLP, depth=5))
    assert setting_edit(before, after) == ["layer_loop.iteration 2 -> 5", "attention.window 0 -> 32 in layers 1,3"]


@pytest.mark.parametrize("name", ["llama-shared", "rnn", "deepseek-v4-reuse", "pg-depth-recurrence", "over-encoding"])
def test_along_a_random_walk_there_are_words_exactly_where_settings_differ_and_none_twice(name):
    path = [Design(anchor(name), {})]
    moves = Moves(Locks(builtin=False), path, 511)
    choose = chooser(random.Random(0))
    while len(path) < 25:
        if move := moves.propose(path[-1], None, choose):
            path.append(move.target)
    for index, design in enumerate(path):
        for other in path[max(0, index - 3) : index + 4]:
            words = setting_edit(design.setting, other.setting)
            assert bool(words) == (design.setting != other.setting)
            assert len(set(words)) == len(words)
