"""Lock groups take whatever `setting show` prints."""

import json

import pytest

from nightloop.config.loop_yaml import Locks
from nightloop.models.anchors import ANCHORS
from nightloop.models.files import load
from nightloop.models.parse import parse
from nightloop.models.specs.base import Lock
from nightloop.search.walk.domains import editable_settings, read_domains
from nightloop.search.walk.locks import BUILTIN, bound_paths, read_groups
from nightloop.search.walk.names import FIELDS, STRUCTURES
from tests.support import MLP, make_workspace

DOMAINS = read_domains(editable_settings(), {}, ())


def members_for(*written):
    return read_groups(Locks.model_validate({"groups": {"mine": list(written)}}), DOMAINS)["mine"].members


@pytest.mark.parametrize("anchor", ANCHORS)
def test_every_path_means_the_name_that_it_is_shown_for(anchor):
    everything = {"all": Lock(members=(*FIELDS, *STRUCTURES))}
    paths_by_name = bound_paths(load(ANCHORS[anchor].path), everything)["all"]["names"]["members"]
    assert len(paths_by_name) > 15
    assert [
        (name, path) for name, paths in paths_by_name.items() for path in paths if name not in members_for(path)
    ] == []


def test_a_path_means_no_more_than_what_can_stand_there():
    assert members_for("forward[0].layer_loop.iteration") == ("layer_loop.iteration",)
    assert members_for("forward[0].layer_loop.body[1].hidden_dim") == ("mlp.hidden_dim", "moe.hidden_dim")
    assert members_for("forward[0].layer_loop.body[0].type") == ("A.type",)
    assert members_for("forward[0].layer_loop.brain.rank") == ("brain.rank",)


def test_a_built_in_groups_name_means_its_members():
    assert members_for("Attention.Heads", "d_model") == (*BUILTIN["attention.heads"].members, "root.d_model")


def test_what_show_prints_can_be_pasted_into_loop_yaml(tmp_path, cli):
    shown = json.loads(cli(tmp_path, "setting", "show", "llama", "--json"))["lock_groups"]["attention.heads"]
    rows = [line.split() for line in cli(tmp_path, "setting", "show", "llama").splitlines()]
    names = [row[2] for row in rows if row[:2] == ["attention.heads", "members"]]
    make_workspace(tmp_path)
    with (tmp_path / "loop.yaml").open("a") as file:
        file.write(f"search:\n  locks:\n    groups:\n      by_name: [{', '.join(names)}]\n      by_path:\n")
        file.writelines(f"        - {path}\n" for path in shown["members"])
    groups = json.loads(cli(tmp_path, "setting", "show", "llama", "--json"))["lock_groups"]
    assert groups["by_name"]["members"] == groups["by_path"]["members"] == shown["members"] != []


def test_the_walk_puts_an_mlp_in_a_time_loop_only_if_told_to():
    assert DOMAINS.values["cell.type"] == ("elman",)
    told = read_domains(editable_settings(), {"cell.type": ["elman", "mlp"]}, ())
    assert told.values["cell.type"] == ("elman", "mlp")
    setting = parse({"forward": [{"time_loop": {"body": [MLP]}}, {"lm_head": {}}]})
    assert bound_paths(setting, BUILTIN)["overrides"]["names"] == {
        "members": {},
        "weak": {"cell.override": ["forward[0].time_loop.body"]},
    }
