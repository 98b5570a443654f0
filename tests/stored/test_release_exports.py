"""Every anchor as release ce2e266 exported it."""

import json

import pytest
import torch

from nightloop.models.export import export
from nightloop.models.parse import parse
from nightloop.models.recognise import embedded_setting, unedited_operators
from tests.models.drawn import redrawn
from tests.stored.release import told, unpack
from tests.support import graph_for

RUN = [
    "llama",
    "mamba",
    "rnn",
    "kimi-linear",
    "deepseek-v4",
    "over-encoding",
    "looped",
    "mixtral",
    "mt-lnn",
    "fly-hybrid",
]
"""Between them they have most kinds of module."""


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    return unpack("exports", tmp_path_factory.mktemp("exports"))


def setting_of(path):
    return parse(json.loads(embedded_setting(path.read_text("utf-8"))))


def test_each_reads_back_as_the_setting_that_it_was(exports, cli):
    for anchor in told(exports)["anchors"]:
        checked = json.loads(cli(exports, "setting", "check", f"{anchor['name']}.py", "--json"))
        assert (checked["id"], checked["parameters"]) == (anchor["id"], anchor["parameters"]), anchor["name"]


@pytest.mark.parametrize("name", ["mamba", "kimi-linear", "rnn", "mt-lnn", "fly-hybrid"])
def test_it_keeps_its_tuned_kernels(exports, name):
    path = exports / f"{name}.py"
    todays = unedited_operators(export(setting_of(path)).encode())
    tuned = {operator: file for operator, file in todays.items() if f"def {operator}(" in path.read_text("utf-8")}
    assert tuned
    assert unedited_operators(path.read_bytes()).items() >= tuned.items()  # the release copied some that go unused


@pytest.mark.parametrize("name", RUN)
def test_it_takes_todays_weights_and_gives_todays_logits(exports, name, monkeypatch):
    """So the weights have kept their names too, which every stored checkpoint depends on."""
    path = exports / f"{name}.py"
    setting = setting_of(path)
    vocab_size = setting.root["vocab_size"]
    monkeypatch.setenv("NIGHTLOOP_WIRING", str(graph_for(setting)))
    namespace = {"__name__": "exported"}
    exec(path.read_text("utf-8"), namespace)
    exported = namespace["build"](vocab_size).double().eval()
    present = redrawn(setting)
    exported.load_state_dict(present.state_dict())
    ids = torch.randint(vocab_size, (1, 20))
    torch.testing.assert_close(exported(ids), present(ids))
