"""Knowing an export again: ours and those of release ce2e266, as written, reformatted and edited."""

import ast
import json

import pytest

from nightloop.errors import InputError
from nightloop.models.anchors import ANCHORS
from nightloop.models.export import export
from nightloop.models.files import load, save
from nightloop.models.known_code import code_of, known_code
from nightloop.models.library import library
from nightloop.models.parse import parse
from nightloop.models.recognise import embedded_setting, unedited_operators
from nightloop.models.syntax import tree_text
from nightloop.runs.code.model_file import read_model
from nightloop.runs.code.store import Code, Store
from tests.stored.release import unpack

pytestmark = pytest.mark.slow

LLAMA_OPERATORS = {"attend", "mlp_hidden", "rotate_halves", "unit_rms"}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = unpack("exports", tmp_path_factory.mktemp("exports"))
    return {path.stem: path.read_text("utf-8") for path in folder.glob("*.py")}


@pytest.fixture(scope="module", params=["released", "today"])
def exports(request, released):
    if request.param == "released":
        return released
    return {name: export(parse(json.loads(embedded_setting(source)))) for name, source in released.items()}


@pytest.fixture
def submit(tmp_path):
    def read(source):
        path = tmp_path / "model.py"
        path.write_text(source, "utf-8")
        return read_model(path, {}, Store(tmp_path / "store"))

    return read


def reformatted(source):
    """Lay the code out anew, with other quotes, another docstring and no comments, so no checksum either."""
    return ast.unparse(ast.parse(source)).replace("A language model", "My model")


def edited(source, old, new):
    assert old in source
    return source.replace(old, new)


def test_all_of_todays_code_is_recorded():
    known = known_code()
    today = code_of(library())
    changed = [name for name, [digest] in today.definitions.items() if digest not in known.definitions.get(name, [])]
    changed += sorted(set(today.imports) - set(known.imports))
    assert not changed, "Read the top of nightloop/models/known_code.py, and run it as a module."


def test_the_text_of_a_tree_does_not_depend_on_the_version_of_python():
    [function] = ast.parse('def f(x):\n    "Doc."\n    return u"é", 0, None').body
    assert tree_text(function) == (
        "FunctionDef(args=arguments(args=[arg(arg='x')]), body=[Return(value=Tuple(ctx=Load(), "
        "elts=[Constant(value='\\xe9'), Constant(value=0), Constant()]))], name='f')"
    )


def test_an_export_is_its_setting_as_written_and_reformatted(exports, submit):
    assert len(exports) >= 26
    for name, source in exports.items():
        setting = load(ANCHORS[name].path)
        assert submit(source) == setting, name
        assert submit(reformatted(source)) == setting, name


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("GAIN = 0.7", "GAIN = 0.5"),
        ("GAIN = 0.7", ""),
        ("GAIN = 0.7", "GAIN = 0.7\nGAIN = 0.7"),
        ("act(gate) * up", "act(gate) + up"),
        ("hidden_dim=384", "hidden_dim=385"),
        ('"hidden_dim": 384', '"hidden_dim": 385'),
        ('"hidden_dim": 384', '"hidden_dim": -1'),
        ("class Mlp(", "class MyMlp("),
        ("import torch\n", "import torch\nimport my_patches\n"),
        ("import torch.nn.functional as F", "import torch as F"),
        ("def build(", "torch.manual_seed(0)\ndef build("),
        ("def build(", "def max(*values): ...\ndef build("),
        ("def build(", "@torch.no_grad()\ndef build("),
    ],
)
def test_an_edited_export_is_code(exports, submit, old, new):
    source = edited(exports["llama"], old, new)
    assert isinstance(submit(source), Code)
    assert isinstance(submit(reformatted(source)), Code)


@pytest.mark.parametrize(
    ("old", "new", "lost"),
    [
        ("import torch\n", "import torch  # a remark\nimport torch\nimport my_own\n", set()),
        ("from torch import Tensor, nn", "from torch import Tensor\nimport torch.nn as nn", set()),
        ("hidden_dim=384", "hidden_dim=385", set()),
        ("def build(", "x = 1\ndef mine(y):\n    B, T, F = y.shape\ndef build(", set()),
        ("act(gate) * up", "act(gate) * up * up", {"mlp_hidden"}),
        ("a * cos - b * sin", "a * cos + b * sin", {"rotate_halves"}),  # in a helper
        ("QUERY_BLOCK = 128", "QUERY_BLOCK = 64", {"attend"}),
        ("def build(", "attend = print\ndef build(", {"attend"}),
        ("def build(", "if True:\n    attend = print\ndef build(", {"attend"}),
        ("def build(", "from mine import attend\ndef build(", {"attend"}),
        ("import torch.nn.functional as F", "import mine as F", {"attend", "unit_rms"}),
    ],
)
def test_an_edited_export_loses_only_the_kernels_of_what_was_edited(exports, old, new, lost):
    source = edited(exports["llama"], old, new)
    assert set(unedited_operators(source.encode())) & LLAMA_OPERATORS == LLAMA_OPERATORS - lost
    assert set(unedited_operators(reformatted(source).encode())) & LLAMA_OPERATORS == LLAMA_OPERATORS - lost


def test_every_tuned_operator_of_an_unedited_export_gets_its_kernel(exports):
    tuned = {name for name, definition in library().definitions.items() if definition.kernel_file}
    for name, source in exports.items():
        defined = {node.name for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)}
        assert set(unedited_operators(source.encode())) == defined & tuned, name


def test_an_export_is_overwritten_unless_it_holds_something_of_the_users(exports, tmp_path):
    path = tmp_path / "model.py"
    setting = load(ANCHORS["rnn"].path)
    for source in exports.values():
        path.write_text(source, "utf-8")
        save(setting, path)
        assert load(path) == setting
    for source in (f"# My note.\n{exports['llama']}", reformatted(exports["llama"])):
        path.write_text(source, "utf-8")
        with pytest.raises(InputError, match="holds something else"):
            save(setting, path)
