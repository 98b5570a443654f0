"""What `run` prints, over an engine whose trials are only a formula."""

import io
import subprocess
import sys
from dataclasses import replace

import pytest
from rich.console import Console
from rich.live import Live

import nightloop
from nightloop.cli.live import LiveDisplay
from nightloop.orchestrator.commands import run as running
from nightloop.orchestrator.engine.session import Ending
from nightloop.orchestrator.engine.status import WorkerStatus, status_of
from nightloop.orchestrator.engine.upkeep import Upkeep
from nightloop.runs.ledger.records import Point
from tests.fake_search import search
from tests.support import make_workspace


@pytest.fixture
def status(tmp_path):
    engine = search(make_workspace(tmp_path), trials=4)
    return replace(status_of(engine, []), hardware={"device": "A CPU", "precision": "fp32"}, worker_count=4)


def shown_on_a_terminal(*updates):
    """Return the lines that stay, and those of the panel under them."""
    lasting = Console(file=io.StringIO(), force_terminal=True, color_system=None, width=120)
    live = Live(console=lasting)
    display = LiveDisplay(live)
    for status, finished in updates:
        display.update(status, finished)
    panel = Console(file=io.StringIO(), width=120)
    panel.print(live.get_renderable())
    return lasting.file.getvalue().splitlines(), [" ".join(line.split()) for line in panel.file.getvalue().splitlines()]


def test_the_panel_has_a_row_for_each_worker(status):
    half_way = Point(tokens=status.budget.tokens // 2, seconds=0.5, loss=3.25)
    workers = [
        WorkerStatus(phase="training", trial=1, last_point=half_way),
        WorkerStatus(phase="running", trial=1, seconds=90.5),
        WorkerStatus(phase="building", trial=1, seconds=3),
        WorkerStatus(phase="idle"),
    ]
    _, panel = shown_on_a_terminal((replace(status, workers=workers), []))
    assert panel[2:6] == [
        "1 tiny start ━━━━━━━━━━·········· 3.250 2k training",
        "1 tiny start ···················· running for 1m30s",
        "1 tiny start ···················· building",
        "idle",
    ]
    assert panel[6].startswith("4 of 4 trials | ")


def test_only_the_leader_is_starred_and_nothing_is_said_twice(status):
    status = replace(status, unused_hardware=frozenset(["A GPU"]))
    trials = list(status.history.trials.values())
    lines, _ = shown_on_a_terminal((status, trials[:2]), (status, trials[2:]))
    assert lines[1] == "4 x A CPU (fp32), 2,000 tokens a trial. Ctrl-C stops."
    assert lines[2].startswith("A GPU stays idle")
    assert [int(line.split()[0]) for line in lines[3:]] == [1, 2, 3, 4]
    leader = status.history.leader().id
    assert [line.split()[3].endswith("*") for line in lines[3:]] == [trial.candidate == leader for trial in trials]


def test_the_suggested_commands_work_when_the_program_is_not_on_the_path(tmp_path, cli, monkeypatch):
    search(make_workspace(tmp_path), trials=2)
    ending = Ending(reason="it is done", failed=False, is_complete=False, mlflow_fault=None, doubt=None)
    monkeypatch.setattr(running, "run_search", lambda *_: ending)
    monkeypatch.setattr(sys, "argv", [f"{nightloop.__path__[0]}/__main__.py"])  # as under `python -m nightloop`
    monkeypatch.setenv("PATH", str(tmp_path))
    [line] = [line for line in cli(tmp_path, "run").splitlines() if " show champion" in line]
    program = line.partition(" show champion")[0].strip().rsplit(" ", 2)
    assert "the champion" in subprocess.check_output([*program, "show", "champion"], cwd=tmp_path, text=True)


@pytest.mark.parametrize(
    ("changes", "may_carry_on"),
    [({}, True), ({"search": {"strategy": "none"}}, False), ({"target": 99}, False)],
)
def test_another_night_is_suggested_only_if_it_could_bring_something(tmp_path, cli, monkeypatch, changes, may_carry_on):
    search(make_workspace(tmp_path, budget={"trials": 12}, **changes), trials=12)
    monkeypatch.setattr(Upkeep, "catch_mlflow_up", lambda *_: None)
    suggestions = cli(tmp_path, "run").partition("What to try next:")[2]
    assert " report " in suggestions
    assert ("run --for 8h" in suggestions) == may_carry_on
