"""Run as a program by test_cluster.py, in namespaces of its own."""

import os
import shutil
import sys
from pathlib import Path

import nightloop as package
from nightloop.runs.ledger.records import State
from tests.orchestrator.workers.cluster.machines import ADDRESS, Machines
from tests.support import background, graph_file, history_of, make_project, make_workspace, nightloop, until

SCRIPT = """
import os, pathlib, helper
pathlib.Path("out").mkdir()
pathlib.Path("out/weights.bin").write_bytes(bytes(range(256)) * 10_000)
print("home", os.environ["HOME"], "secret", os.environ.get("SECRET"), os.path.exists(".env"), "nice", os.nice(0))
print("loss:", helper.FACTOR * float(open("data/value.txt").read()))
"""
CURVE_SCRIPT = """
import sys, time
level = float(sys.argv[1].partition("=")[2])
for epoch in range(1, 13):
    print("loss:", level + 1 / epoch, "size: 3")
    time.sleep(60 if level == 5 and epoch == 6 else 0)
"""


def cache_of(machines, number):
    files = (machines.home(number) / ".cache/nightloop/depot-1").iterdir()
    return {path.name: path.stat().st_ino for path in files if path.is_file()}


def a_search_outlives_its_nodes(machines, private):
    """It starts with no node. One joins and loses power in a trial, and another joins."""
    (folder := private / "lm").mkdir()
    shutil.copy(graph_file(), folder / "brain.graph")
    task = {"wiring": "brain.graph", "start": ["tiny.json", "fly-mb"]}
    make_workspace(folder, task=task, budget={"tokens": 15_000}, workers={"address": ADDRESS, "count": None})
    with background(folder, "run", "--trials", "4") as engine:
        assert any("Waiting for a node" in line for line in engine.stdout)  # remarks may come first
        first = machines.add(2)
        until(lambda: (history := history_of(folder)).finished >= 1 and history.counts[State.RUNNING])
        sent = cache_of(machines, 2)
        until(lambda: (history := history_of(folder)).finished >= 2 and history.counts[State.RUNNING])
        assert cache_of(machines, 2) == sent
        assert len(sent) == len([*folder.glob("runs/.cache/corpora/*/*"), "the graph"])
        first.kill()
        second = machines.add(3)
        assert engine.wait(180) == 0, engine.stdout.read()
        output = engine.stdout.read()
    trials = history_of(folder).trials.values()
    assert [trial.state for trial in trials] == [State.DONE] * 4, trials
    assert list(trials)[2].machine_faults >= 1
    assert all(
        words in output for words in ("10.77.0.2 has joined", "Leaving out node 10.77.0.2", "10.77.0.3 has joined")
    ), output
    assert cache_of(machines, 3).keys() == sent.keys()
    return second


def a_command_gets_its_code_and_protected_data_and_no_secret(machines, private):
    files = {"helper.py": "FACTOR = 3", "data/value.txt": "7", ".env": "KEY=1", ".gitignore": "data/\n.env\n"}
    folder = make_project(private / "command", SCRIPT, files, task={"protect": ["data"]}, workers={"address": ADDRESS})
    os.environ["SECRET"] = "of the engine's machine"
    nightloop(folder, "run", "--trials", "1")
    assert [trial.score for trial in history_of(folder).trials.values()] == [21]
    log = (folder / "runs/test/trials/1.log").read_text()
    assert f"home {machines.home(3)} secret None False nice {os.nice(0)}\n" in log, log
    assert (folder / "runs/test/trials/1/out/weights.bin").read_bytes() == bytes(range(256)) * 10_000
    assert not list((machines.home(3) / ".cache/nightloop/depot-1/trials").iterdir())
    return folder


def a_hopeless_trial_is_pruned_on_its_node(private):
    options = {"space": {"level": [1, 5]}, "search": {"strategy": "grid", "prune": True}}
    folder = make_project(private / "pruned", CURVE_SCRIPT, workers={"address": ADDRESS, "count": 1}, **options)
    nightloop(folder, "run", "--trials", "2")
    whole, stopped = history_of(folder).trials.values()
    assert (whole.metrics, stopped.state) == ({"size": 3}, State.PRUNED), stopped


def a_ladders_trials_get_their_own_rungs(private):
    script = "import os; print('loss:', os.environ['NIGHTLOOP_BUDGET_S'])"
    options = {"task": {"deterministic": True}, "budget": {"trial": 100, "final": 400}}
    folder = make_project(private / "ladder", script, workers={"address": ADDRESS, "count": 1}, **options)
    nightloop(folder, "run", "--trials", "2")
    history = history_of(folder)
    assert [(trial.budget, trial.score) for trial in history.trials.values()] == [(100, 100), (400, 400)]
    assert history.champion_verdict.budget == 400


def another_version_is_refused(machines, folder):
    other = shutil.copytree(Path(package.__file__).parent, machines.folder / "other/nightloop")
    (other / "errors.py").write_text((other / "errors.py").read_text() + "# of another release\n")
    machines.add(4, PYTHONPATH=str(other.parent))
    with background(folder, "submit", "--wait") as engine:
        engine.wait(120)
        output = engine.stdout.read()
    assert engine.returncode == 1, output
    assert "No node of the cluster can be used. node 10.77.0.4: its nightloop is 0.1.0 (source" in output, output


def main(folder):
    (private := folder / "private").mkdir()
    os.chdir(private)  # Ray puts the engine's folder on the workers' import path
    machines = Machines(folder, private)
    node = a_search_outlives_its_nodes(machines, private)
    project = a_command_gets_its_code_and_protected_data_and_no_secret(machines, private)
    a_hopeless_trial_is_pruned_on_its_node(private)
    a_ladders_trials_get_their_own_rungs(private)
    node.kill()
    (project / "helper.py").write_text("FACTOR = 2")
    another_version_is_refused(machines, project)
    print("All is well.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
