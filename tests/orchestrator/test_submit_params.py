import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nightloop.config.overrides import checked_overrides, overridden
from nightloop.config.space import starting_params, within
from nightloop.config.space_reader import read_command_space
from nightloop.errors import InputError
from tests.fake_search import in_process, search
from tests.support import history_of, make_project, make_workspace

WRITTEN = {
    "lr": {"low": "1e-4", "high": "1.0", "log": True},
    "depth": {"low": "2", "high": "12", "step": "2"},
    "sizes": [["64", "64"], ["128"]],
    "norm": ["null", "true", "batch"],
    "optimizer": ["adam", "sgd"],
    "nesterov": {"values": ["false", "true"], "when": {"optimizer": "sgd"}},
    "momentum": {"low": "0.5", "high": "0.9", "when": {"nesterov": "true"}},
}
SPACE = read_command_space(WRITTEN)
START = starting_params(SPACE, usual={})


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("lr", "1", 1.0),
        ("lr", "0.0123456", 0.0123456),
        ("depth", "4.0", 4),
        ("sizes", "[64, 64]", [64, 64]),
        ("sizes", "(128,)", [128]),
        ("norm", "None", None),
        ("norm", "True", True),
        ("optimizer", "Adam", "adam"),
    ],
)
def test_a_typed_value_becomes_the_spaces_own(name, text, value):
    assert json.dumps(checked_overrides({name: text}, SPACE, {}, START)) == json.dumps({name: value})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"lrr": "1"}, "no parameter lrr. Did you mean lr?"),
        ({"lr": "3"}, "lr: 3 is not between 0.0001 and 1"),
        ({"lr": "fast"}, "is not a number"),
        ({"lr": float("nan")}, "is not a number"),
        ({"lr": float("inf")}, "is not between"),
        ({"depth": "5"}, "not among its steps. The nearest is"),
        ({"norm": "1"}, "not among its values"),
        ({"momentum": "0.6"}, "exists only where nesterov is True"),
    ],
)
def test_a_value_that_the_space_lacks_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        checked_overrides(given, SPACE, {}, START)


POINTS = st.tuples(*(st.floats(0, 1) for _ in SPACE)).map(
    lambda shares: within(SPACE, {name: SPACE[name].at(share) for name, share in zip(SPACE, shares, strict=True)}, {})
)


@given(POINTS, POINTS, st.sets(st.sampled_from(list(SPACE))))
def test_own_parameters_make_a_point_of_the_space_with_any_champions(first, later, names):
    own = checked_overrides({name: first[name] for name in names & first.keys()}, SPACE, {}, first)
    params = overridden(SPACE, later, own)
    assert params == within(SPACE, params, {})
    assert all(params[name] == first[name] for name in names & first.keys())


def test_parameters_keep_their_values_while_the_others_follow_the_champion(tmp_path, cli):
    space = {name: {"low": 0.0, "high": 4.0} for name in "xy"}
    settings = {"space": space, "search": {"strategy": "none"}, "task": {"deterministic": True}}
    folder = make_project(tmp_path, "print(x + y)", **settings)
    search(folder, formula=in_process)
    for assignment in ("x=0.5", "y=1.25", "y=1.25"):
        answer = json.loads(cli(folder, "submit", "--set", assignment, "--json"))
    assert answer["repeat"]
    champion = search(folder, formula=in_process).history.champion()
    assert (champion.params, champion.edit) == ({"x": 0.5, "y": 1.25}, "y 1.25")

    (folder / "train.py").write_text("print(x + y - 1)")
    cli(folder, "submit", "champion", "--set", "x=0")
    assert search(folder, formula=in_process).history.champion().code == champion.code
    cli(folder, "submit", "--set", "x=0.25")
    history = search(folder, formula=in_process).history
    assert history.scores(history.champion().id) == [0.5]


def test_a_recipe_is_submitted_alone_or_with_a_setting(tmp_path, cli):
    folder = make_workspace(tmp_path, search={"strategy": "none"})
    start = search(folder).history.champion()
    cli(folder, "submit", "--set", "lr=0.008", "--set", "train.weight_decay=0.1")
    cli(folder, "submit", "llama", "--set", "batch=4")
    alone, with_a_setting = (submission.candidate for submission in history_of(folder).submissions)
    assert alone.setting == start.setting
    assert alone.params == start.params | {"train.lr": 0.008, "train.weight_decay": 0.1}
    assert (with_a_setting.name, with_a_setting.params) == ("llama", start.params | {"train.batch": 4})
    for words, message in [("batch=0.5", "train.batch: "), ("lr", "write NAME=VALUE")]:
        with pytest.raises(InputError, match=message):
            cli(folder, "submit", "--set", words)
