import pytest

from nightloop.models.anchors import ANCHORS
from nightloop.models.files import load
from nightloop.models.naming import inherited_name, wiring_label
from nightloop.models.parse import parse
from tests.support import ATTENTION, MLP, stack


def pure(**fields):
    return parse({"forward": [{"connectome": fields}, {"lm_head": {"tie_embedding": False}}]})


SETTINGS = {name: load(ANCHORS[name].path) for name in ("fly-pure", "fly-mb", "fly-mb-shuffled", "llama", "rnn")} | {
    "no edges": pure(wiring="none"),
    "brain alone": parse(stack(ATTENTION, MLP, loop={"brain": {}})),
    "both": parse(stack(ATTENTION, {"type": "mushroom_body"}, loop={"brain": {"wiring": "shuffled"}})),
}


@pytest.mark.parametrize(
    ("name", "parent", "child", "expected"),
    [
        ("fly-mb", "fly-mb", "llama", "attention-mlp"),
        ("fly-pure", "fly-pure", "rnn", "elman"),
        ("fly-pure", "fly-pure", "no edges", "edgeless"),
        ("my-brain", "fly-pure", "rnn", "elman"),
        ("fly-pure", "llama", "rnn", "elman"),  # an earlier release left the parent with that name
        ("edgeless", "no edges", "fly-pure", "connectome"),
        ("fly-hybrid", "both", "brain alone", "fly-hybrid"),
        ("fly-mb", "fly-mb", "fly-mb-shuffled", "fly-mb"),
        ("llama", "llama", "fly-mb", "llama"),
        ("llama", "llama", "rnn", "llama"),
    ],
)
def test_a_name_is_kept_only_while_the_connectome_is(name, parent, child, expected):
    assert inherited_name(name, SETTINGS[parent], SETTINGS[child]) == expected


def test_the_label_says_which_edges_run():
    assert {name: wiring_label(setting, "larva") for name, setting in SETTINGS.items()} == {
        "fly-pure": "larva",
        "fly-mb": "larva",
        "fly-mb-shuffled": "larva (shuffled)",
        "llama": None,
        "rnn": None,
        "no edges": None,
        "brain alone": "larva",
        "both": "larva (partly shuffled)",
    }
