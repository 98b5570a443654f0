import os
import subprocess
import sys
import threading
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import optuna
import pytest
import torch

from nightloop.agent.files import editable_files
from nightloop.config.space import Choices, Range
from nightloop.errors import InputError
from nightloop.orchestrator.commands.optimize import set_up
from nightloop.orchestrator.workers.cluster.node_agent import NodeAgent
from nightloop.runs.views.read import read_search
from nightloop.runs.workspace import Workspace
from nightloop.tasks.file_chunks import FileChunk
from nightloop.tasks.python.identity import Identity
from nightloop.tasks.python.runner import PythonRunner
from nightloop.tasks.registry import task_of
from nightloop.tasks.resources import WorkerResources
from tests.fake_search import search
from tests.tasks.command.helpers import contents
from tests.tasks.python.helpers import run

CELL = """
import functools, dataclasses, pydantic
class Options(pydantic.BaseModel):
    size: int = 1
@dataclasses.dataclass
class Shift:
    by: float = 0.5
    def apply(self, x):
        return x + self.by
@functools.cache
def factorial(n):
    return n * factorial(n - 1) if n else 1
NAMES, SHIFT = {"a", "b", "c", "d"}, Shift()
def objective(params):
    return SHIFT.apply(factorial(3)) + len(NAMES) + Options().size + (params.get("k") in {"x", "y", "z"})
"""


def identity_of(cell, **data):
    namespace = {"__name__": "__main__"} | data
    exec(cell, namespace)
    return Identity(namespace["objective"], {"__main__"}).parts


def test_a_function_is_the_same_in_another_process_and_another_cell():
    program = f"from nightloop.tasks.python.identity import Identity\n{CELL}"
    program += "print(Identity(objective, {'__main__'}).parts)"
    printed = subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": "5"})
    commented = "\n\n" + CELL.replace("(params):\n", '(params):\n    """Words."""\n    # and more\n')
    assert printed.decode().strip() == str(identity_of(commented))


@pytest.mark.parametrize(
    ("old", "new", "part"),
    [
        ("(3)", "(4)", "its code"),
        ("int = 1", "int = 2", "Options"),
        ("else 1", "else 2", "factorial"),
        ("x + self", "x - self", "SHIFT"),
        ('"d"', '"e"', "NAMES"),
    ],
)
def test_an_edit_shows_in_its_own_part(old, new, part):
    before, after = identity_of(CELL), identity_of(CELL.replace(old, new))
    assert [name for name in before if before[name] != after[name]] == [part]


@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_captured_data_count_by_their_content(make):
    first, equal, other = (identity_of("objective = lambda params: X", X=make([1.0, last])) for last in (2, 2, 3))
    assert first == equal != other


def settings(space=None, **task):
    return {"task": {"direction": "minimize", "deterministic": True} | task, "space": space or {"x": [1, 2, 3]}}


def test_a_closure_runs_on_the_projects_files_and_leaves_them_alone(tmp_path, way):
    (tmp_path / "data.txt").write_text("10")
    calls = []
    notes = tmp_path / "notes.txt"
    notes.write_text("mine")

    def objective(scale, params):
        calls.append(params)
        notes.write_text("the trial's")
        with open("data.txt") as file:  # noqa: PTH123
            return scale * int(file.read()) + len(calls) + params["x"]

    folder = tmp_path / "search"
    set_up(partial(objective, 10), settings(), folder, tmp_path)
    assert sorted(trial.score for trial in run(folder).trials.values()) == [102, 103, 104]
    assert (notes.read_text(), calls) == ("mine", [])


def test_only_the_function_that_has_scores_is_carried_on(tmp_path, monkeypatch):
    def scaled(factor):
        return lambda params: factor * params["x"] + __import__("helper").OFFSET + len("helper.py")

    folder = tmp_path / "search"
    (tmp_path / "helper.py").write_text("OFFSET = 1")
    set_up(lambda params: None, settings(), folder, tmp_path)
    run(folder, 1)
    mended = set_up(scaled(2), settings() | {"budget": {"trials": 1}}, folder, tmp_path)  # nothing has scored yet
    assert mended.config.budget.trials == 2
    history = run(folder, 2)
    trial = history.trials[2]
    assert trial.score == 2 * history.candidates[trial.candidate].params["x"] + 10

    (tmp_path / "helper.py").write_text("OFFSET = 1  # a comment")
    (tmp_path / "plots.py").write_text("unrelated = True")
    set_up(scaled(2), settings({"x": [1, 2, 3, 4]}), folder, tmp_path)
    before = contents(folder)
    with pytest.raises(InputError, match="it differs in factor"):
        set_up(scaled(3), settings(), folder, tmp_path)
    with pytest.raises(InputError, match=r"^direction: was minimize, and is now maximize.*another `folder`"):
        set_up(scaled(2), settings(direction="maximize"), folder, tmp_path)
    (tmp_path / "helper.py").write_text("OFFSET = 2")
    with pytest.raises(InputError, match=r"it differs in helper\.py"):
        set_up(scaled(2), settings(), folder, tmp_path)
    assert contents(folder) == before


def test_a_search_in_a_folder_of_its_own_protects_the_projects_files_and_is_no_part_of_its_code(tmp_path):
    labels = tmp_path / "labels.txt"
    labels.write_text("true")
    (tmp_path / "helper.py").write_text("")
    folder = tmp_path / "search"
    set_up(len, settings(protect=["labels.txt"]), folder, tmp_path)
    code = run(folder, 1).champion().code
    workspace = Workspace(folder)
    assert set(workspace.store.files(code)) == {"helper.py", "labels.txt"}
    assert set(editable_files(workspace, code, ["."])) == {"helper.py"}
    labels.write_text("false")
    assert set(task_of(workspace).changed_protected_files(read_search(workspace).metadata)) == {labels}


def test_a_space_is_read_as_python_means_it(tmp_path):
    space = {
        "text": ["1", "null", "", None, True],
        "tiny": {"low": 1e-05, "high": np.float64(1), "log": True},
        "counted": np.arange(3),
        "shapes": [(64, 64), (8,)],
        "theirs": optuna.distributions.IntDistribution(1, 9, step=2),
    }
    assert set_up(len, settings(space), tmp_path, tmp_path).config.space == {
        "text": Choices(("1", "null", "", None, True)),
        "tiny": Range(1e-05, 1.0, log=True),
        "counted": Choices((0, 1, 2)),
        "shapes": Choices(([64, 64], [8])),
        "theirs": Range(1, 9, step=2),
    }


@pytest.mark.parametrize(
    ("function", "space", "message"),
    [
        (len, {"x": (0, 1)}, r"space\.x: write .* for a range"),
        (len, {"x": [dict]}, r"space\.x: a type cannot be stored"),
        (len, {"x": {"low": 2, "high": 1}}, r"^space\.x: low, 2, is above high"),
        (partial(len, threading.Lock()), None, "cannot be sent to a worker: cannot pickle '_thread.lock'"),
        (0.5, None, "is a float"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(tmp_path, function, space, message):
    with pytest.raises(InputError, match=message):
        set_up(function, settings(space), tmp_path / "search", tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_a_loop_yaml_of_the_users_own_is_not_replaced(tmp_path):
    (tmp_path / "loop.yaml").write_text("task: {kind: lm}")
    with pytest.raises(InputError, match="a search of your own"):
        set_up(len, settings(), tmp_path, tmp_path)
    assert (tmp_path / "loop.yaml").read_text() == "task: {kind: lm}"


class Node:
    """A cluster's node, with its real cache and without Ray."""

    visit = "one"

    def __init__(self):
        self.agent = NodeAgent()
        self.folder = self.agent.folder

    def send(self, files):
        for digest in self.agent.missing(list(files)):
            self.agent.receive(digest, 0, files[digest].read_bytes(), is_last=True)

    def arrange(self, files):
        self.send({file.digest: file.path for file in files.values()})
        return self.agent.arrange({name: file.digest for name, file in files.items()})


def test_a_node_keeps_the_function_loaded_and_sends_its_files_back(tmp_path, monkeypatch):
    def objective(params):
        Path("model.txt").write_text(str(params["x"]))
        return {"score": params["x"], "interpreter": os.getppid()}

    def on_the_node(job):
        events = list(runner.run(job.relocated(node)))
        for chunk in (event for event in events if isinstance(event, FileChunk)):
            chunk.write_to(job.output_paths)
        return events[-1]

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "node"))
    node, folder = Node(), tmp_path / "search"
    set_up(objective, settings(), folder, folder)
    with closing(PythonRunner(WorkerResources(threads=1, memory=10**10, gpu=None, remote=True))) as runner:
        trials = search(folder, formula=on_the_node).history.trials.values()
    assert len({trial.metrics["interpreter"] for trial in trials}) == 1
    assert sorted((folder / f"runs/search/trials/{trial.id}/model.txt").read_text() for trial in trials) == list("123")
