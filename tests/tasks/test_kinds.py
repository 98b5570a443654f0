"""A new kind of task needs its own files and one entry in the table, and nothing else knows which kinds there are."""

import ast
import json
import pickle
import subprocess
import sys

import pytest
import yaml

from nightloop.config.kinds.table import KINDS, recorded_kind
from nightloop.config.objective import Objective
from nightloop.errors import InputError
from nightloop.orchestrator.commands.submit import submit
from nightloop.orchestrator.engine.brief import write_brief
from nightloop.orchestrator.engine.plan import comparison_plan
from nightloop.orchestrator.workers.actor import TrialActor
from nightloop.runs.workspace import Workspace
from nightloop.tasks.designs import find_designs
from nightloop.tasks.registry import task_of
from nightloop.tasks.resources import WorkerResources
from tests.fake_search import search, story
from tests.support import REPOSITORY, make_project, make_workspace
from tests.tasks.third_kind import BOWL

MAY_IMPORT_A_KIND = {
    "tasks/python/": {"python", "command"},
    "config/kinds/python.py": {"command"},
    "orchestrator/commands/optimize.py": {"python", "command"},
    "config/kinds/table.py": {"lm", "command", "python"},
    "tasks/lm/": {"lm"},
    "tasks/command/": {"command"},
    "training/data/": {"lm"},  # prepares a language model's text
    "config/loop_yaml.py": {"lm"},  # `Config.lm`
    # Commands, or parts of them, that are about one kind by their nature.
    "cli/data.py": {"lm"},
    "cli/mcp_server.py": {"lm"},  # checks a setting
    "orchestrator/commands/train_plan.py": {"lm"},
    "orchestrator/commands/show.py": {"command"},  # lists a trial's outputs
    "orchestrator/commands/doctor.py": {"lm", "command"},
}


@pytest.fixture
def bowl(monkeypatch):
    """Register the third kind, and return a function that writes a loop.yaml for it."""
    monkeypatch.setitem(KINDS, "bowl", BOWL)

    def write(folder, bottom=3, strategy="auto"):
        config = {
            "name": "test",
            "task": {"kind": "Bowl", "bottom": bottom},
            "space": {"x": {"low": -5.0, "high": 5.0}},
            "search": {"strategy": strategy},
        }
        folder.mkdir(exist_ok=True)
        (folder / "loop.yaml").write_text(yaml.safe_dump(config))
        return folder

    return write


def run(folder, trials):
    """Search with the real actor around the kind's runner. Jobs are pickled, as they are on their way to Ray."""
    actor = TrialActor(WorkerResources(threads=1, memory=10**9, gpu=None), task_of(Workspace(folder)).runner)
    return search(folder, trials, formula=lambda job: list(actor.run(pickle.loads(pickle.dumps(job))))[-1]).history


@pytest.mark.parametrize("strategy", ["auto", "mcmc", "optuna", "random", "grid"])
def test_every_strategy_finds_a_better_champion_for_a_third_kind(tmp_path, bowl, strategy):
    history = run(bowl(tmp_path, strategy=strategy), trials=60)
    assert history.kind == "bowl"
    assert history.promotions > 0
    assert abs(history.champion().params["x"] - 3) < 1.5  # it starts 3 away


def test_a_third_kind_resumes_exactly_and_is_held_to_its_fingerprint(tmp_path, bowl):
    unbroken = run(bowl(tmp_path / "unbroken", strategy="random"), trials=12)
    folder = bowl(tmp_path / "resumed", strategy="random")
    actor = TrialActor(WorkerResources(threads=1, memory=10**9, gpu=None), task_of(Workspace(folder)).runner)
    search(folder, 12, formula=lambda job: next(actor.run(job)), turns=5)
    assert story(run(folder, trials=12)) == story(unbroken)

    with pytest.raises(InputError, match=r"task.bottom: was 3.0, and is now 4.0"):
        run(bowl(folder, bottom=4), trials=13)
    with pytest.raises(InputError, match=r"task.kind: was bowl, and is now command"):
        search(make_project(folder, "", committed=False), trials=13)


def test_the_commands_show_a_third_kind(tmp_path, bowl, cli):
    history = run(bowl(tmp_path, strategy="random"), trials=30)
    champion = history.champion()

    leaderboard = cli(tmp_path, "leaderboard")
    assert "height" in leaderboard
    assert "tokens" not in leaderboard
    assert "self-reported" not in leaderboard
    assert "baselines" not in leaderboard
    assert champion.id in cli(tmp_path, "show", "champion")
    assert champion.name in cli(tmp_path, "status")
    assert len(json.loads(cli(tmp_path, "trials", "--json"))) > 0
    cli(tmp_path, "report")
    assert champion.name in (tmp_path / "runs" / "test" / "report.html").read_text("utf-8")

    workspace = Workspace(tmp_path)
    assert "There is no code to edit in a bowl." in write_brief(workspace)
    with pytest.raises(InputError, match="A bowl takes no submissions"):
        submit(workspace, None, note="")


def test_a_third_kinds_comparison_is_named_after_its_fingerprint(tmp_path, bowl):
    run(bowl(tmp_path), trials=1)

    def name_with(bottom):
        workspace = Workspace(bowl(tmp_path, bottom=bottom))
        return comparison_plan(workspace, find_designs(workspace, "bowl"), 2, "validation", print).workspace.config.name

    assert name_with(3) == name_with(3) != name_with(4)


def test_a_ledger_from_before_kinds_were_recorded_is_told_by_its_objective():
    assert recorded_kind(None, Objective()) == "lm"
    assert recorded_kind(None, Objective(metric="loss", self_reported=True)) == "command"
    assert recorded_kind("bowl", Objective(self_reported=True)) == "bowl"


def imported_kinds(tree):
    modules = []
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            modules += [f"{node.module}.{alias.name}." for alias in node.names]
        elif isinstance(node, ast.Import):
            modules += [f"{alias.name}." for alias in node.names]
    return {
        kind
        for kind in KINDS
        if any(module.startswith((f"nightloop.tasks.{kind}.", f"nightloop.config.kinds.{kind}.")) for module in modules)
    }


def compares_the_kind_with_a_name(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare):
            parts = list(ast.walk(node))
            reads_a_kind = any(isinstance(part, ast.Attribute) and part.attr == "kind" for part in parts)
            if reads_a_kind and any(isinstance(part, ast.Constant) and part.value in KINDS for part in parts):
                return True
    return False


def test_nothing_outside_a_kinds_own_files_asks_for_that_kind():
    package = REPOSITORY / "nightloop"
    for path in package.rglob("*.py"):
        name = path.relative_to(package).as_posix()
        tree = ast.parse(path.read_bytes())
        assert not compares_the_kind_with_a_name(tree), f"{name} should ask the task or its traits"
        allowed = next((kinds for place, kinds in MAY_IMPORT_A_KIND.items() if name.startswith(place)), set())
        assert imported_kinds(tree) <= allowed, f"{name} should ask the task or its traits"


@pytest.mark.parametrize(("make", "other"), [(make_workspace, "command"), (lambda path: make_project(path, ""), "lm")])
def test_a_task_loads_neither_torch_nor_the_other_kind(tmp_path, make, other):
    program = (
        "import sys, pathlib\n"
        "from nightloop.runs.workspace import Workspace\n"
        "from nightloop.tasks.registry import task_of\n"
        "task_of(Workspace(pathlib.Path(sys.argv[1]))).start_designs()\n"
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program, make(tmp_path)], text=True).split()
    assert "nightloop.tasks.base" in loaded
    assert not {"torch", f"nightloop.tasks.{other}"} & set(loaded)
