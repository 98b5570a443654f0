import ast
import json
import os
import re
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings

from nightloop.errors import InputError
from nightloop.models.anchors import ANCHORS
from nightloop.models.export import export
from nightloop.models.files import load
from nightloop.models.parse import parse
from nightloop.models.recognise import embedded_setting
from tests.models.drawn import documents, redrawn
from tests.support import graph_for

pytestmark = pytest.mark.slow


def anchor_source(name):
    return export(load(ANCHORS[name].path))


def check_export(setting):
    source = export(setting)
    namespace = {"__name__": "exported"}
    exec(source, namespace)
    with patch.dict(os.environ, NIGHTLOOP_WIRING=str(graph_for(setting))):
        theirs, resized = (namespace["build"](size) for size in (setting.root["vocab_size"], 29))
    ours = redrawn(setting)
    theirs = theirs.double().eval()
    theirs.load_state_dict(ours.state_dict())
    assert len(list(theirs.parameters())) == len(list(ours.parameters()))  # so the same ones are shared
    ids = torch.randint(setting.root["vocab_size"], (2, 40))
    assert torch.equal(theirs(ids), ours(ids))
    assert resized(ids % 29).shape == (2, 40, 29)
    assert parse(json.loads(embedded_setting(source))) == setting


@pytest.mark.parametrize("name", ANCHORS)
def test_anchor(name):
    check_export(load(ANCHORS[name].path))


@settings(max_examples=40)
@given(documents())
def test_random_setting(document):
    check_export(parse(document))


def test_exports_need_only_torch_and_are_clean_code(tmp_path, cli):
    cli(tmp_path, "setting", "export", "--all", "out")
    files = sorted((tmp_path / "out").glob("*.py"))
    assert {file.stem for file in files} == set(ANCHORS)
    for file in files:
        imports = [
            node
            for node in ast.walk(ast.parse(file.read_text("utf-8")))
            if isinstance(node, ast.Import | ast.ImportFrom)
        ]
        assert {ast.unparse(node).split()[1].partition(".")[0] for node in imports} - sys.stdlib_module_names == {
            "torch"
        }
    lint = [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F,E", "--line-length", "120", *files]
    subprocess.run(lint, check=True)


def test_an_export_holds_only_the_operators_it_uses():
    def classes(name):
        return set(re.findall(r"^class (\w+)", anchor_source(name), re.MULTILINE))

    frame = {"Context", "Embedding", "Head", "LanguageModel", "Loop", "Chain", "Sublayer", "RmsNorm", "SquaredRelu"}
    assert classes("rnn") == frame | {"Elman"}
    assert classes("mamba") == frame | {"Mamba", "CausalConv", "SelectiveScan"}
    # An operator is copied whole, and so with the parts that its options would build.
    assert classes("llama") == frame | {"Attention", "Sharing", "ValueEmbedding", "Mlp"}


@pytest.mark.parametrize("name", ["kimi-linear", "deepseek-v4-reuse", "over-encoding", "rnn"])
def test_comments_point_at_the_json_that_their_code_comes_from(name):
    source = anchor_source(name)
    tied = re.findall(r"def (\w+)_\d+\(\) -> Sublayer:  # (\S+)", source)
    assert tied
    for function, path in tied:
        item = json.loads(embedded_setting(source))
        for step in re.findall(r"[\w-]+", path):
            item = item[int(step) if step.isdigit() else step]
        assert function == item.get("type", "over_encoding")


def test_there_and_back_through_the_command(tmp_path, cli):
    for name in ("llama", "deepseek-v4"):
        cli(tmp_path, "setting", "export", name, "--out", "model.py")
    source = (tmp_path / "model.py").read_text("utf-8")
    (tmp_path / "model.py").write_text(f"# My note.\n\n{source}", "utf-8-sig", newline="\r\n")
    cli(tmp_path, "setting", "export", "model.py", "--out", "x.json")
    assert load(tmp_path / "x.json") == load(ANCHORS["deepseek-v4"].path)


def test_an_edited_export_is_neither_taken_for_its_setting_nor_run_nor_overwritten(tmp_path, cli):
    edited = (
        anchor_source("llama").replace("hidden_dim=384", "hidden_dim=385") + f"open({str(tmp_path / 'ran')!r}, 'w')"
    )
    (tmp_path / "model.py").write_text(edited, "utf-8")
    (tmp_path / "own.py").write_text("def build(vocab_size): ...")
    with pytest.raises(InputError, match="edited after export"):
        cli(tmp_path, "setting", "export", "model.py", "--out", "x.json")
    with pytest.raises(InputError, match="holds no setting"):
        cli(tmp_path, "setting", "check", "own.py")
    with pytest.raises(InputError, match="exists, and holds something else"):
        cli(tmp_path, "setting", "export", "llama", "--out", "model.py")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.py", "own.py"]
    assert (tmp_path / "model.py").read_text("utf-8") == edited
