"""The real service and engine."""

import json
import shlex
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace

import psutil
import pytest

from nightloop.orchestrator.commands.forecast import expected_seconds_left
from nightloop.orchestrator.engine import notify
from nightloop.orchestrator.loop import control, service
from nightloop.runs import switch as switches
from nightloop.runs.views.read import read_search
from nightloop.runs.workspace import open_workspace
from tests.fake_search import really, search
from tests.orchestrator.loop.project import ENDLESS, processes_of, project
from tests.support import background, history_of, make_workspace, nightloop, report, until

pytestmark = pytest.mark.slow

AGENT = """
import pathlib, subprocess, sys
with open(pathlib.Path.home() / "prompts", "a") as file:
    print(repr(sys.argv[1]), file=file)
pathlib.Path("lib.py").write_text("BONUS = 1")
subprocess.run(["nightloop", "submit"], check=True)
"""


NOTIFY = ["sh", "-c", "cat >> ~/notices"]


def notices(home):
    path = home / "notices"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def progress(root, more=2):
    before = history_of(root).finished
    until(lambda: history_of(root).finished >= before + more)


def test_it_goes_on_through_a_crash_and_a_reboot_until_it_is_disabled(root, home, monkeypatch):
    monkeypatch.setenv("SECRET_KEY", "hunter2")
    (home / "bin/my-python").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    (home / "bin/my-python").chmod(0o755)
    project(root, **ENDLESS | {"task": ENDLESS["task"] | {"run": "my-python train.py"}}, budget={"total": "2h"})
    assert all(part in nightloop(root, "enable").stdout for part in ("2h", "about ", "systemd"))
    progress(root)
    assert "systemd-inhibit --what=idle" in (home / "calls").read_text()
    assert "The loop is on" in nightloop(root, "run", status=2).stderr
    status = report(root, "status")
    assert (status["enabled"], status["running"], status["loop"]["service"]) == (True, True, True)

    psutil.Process(first := switches.read(root).engine_pid).kill()
    until(lambda: switches.read(root).engine_pid != first)
    progress(root)

    while processes := processes_of(home):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    assert "its service is not running" in nightloop(root, "status").stdout
    finished = {trial.id: trial for trial in history_of(root).trials.values() if trial.state.finished}
    [unit] = (home / ".config/systemd/user").iterdir()
    command = shlex.split(unit.read_text().partition("ExecStart=")[2].partition("\n")[0].replace("%%", "%"))
    with subprocess.Popen(command, env={}, cwd="/") as rebooted:
        try:
            progress(root)
        finally:
            nightloop(root, "disable")
    assert (rebooted.returncode, processes_of(home), unit.exists()) == (0, [], False)
    trials = history_of(root).trials
    assert finished.items() <= trials.items()
    assert all(trial.score for trial in trials.values() if trial.state.finished)
    assert not any(b"hunter2" in path.read_bytes() for path in (root / ".nightloop").iterdir())

    subprocess.run(command, env={}, check=True, timeout=60)
    assert (processes_of(home), report(root, "status")["enabled"]) == ([], False)


def test_an_agent_of_your_own_reaches_the_target_and_the_loop_ends_by_itself(root, home):
    (home / "agent.py").write_text(AGENT)
    loop = {"agent": [sys.executable, str(home / "agent.py"), "{prompt}"], "notify": NOTIFY}
    nightloop(project(root, target=1.5, loop=loop), "enable")
    until(lambda: not switches.read(root).enabled and not processes_of(home))
    status = report(root, "status")
    assert (status["loop"]["why"], status["promotions"]) == ("the target of 1.5 is reached", 1)
    assert (status["loop"]["boot"], list((home / ".config/systemd/user").iterdir())) == (None, [])
    assert "Round 1 of 100" in (home / "prompts").read_text()
    assert "replaces train" in nightloop(root, "logs").stdout
    promotion, end = notices(home)
    assert (promotion["event"], "replaces train" in promotion["message"]) == ("promotion", True)
    assert (end["event"], end["message"]) == ("end", "Stopped: the target of 1.5 is reached.")
    assert end["champion"]["score"] == pytest.approx(1, abs=0.05)


def test_resume_wakes_an_idle_agent_and_a_stuck_loop_says_so(root, home, cli):
    loop = {"agent": ["true", "{prompt}"], "notify": NOTIFY}
    search(project(root, loop=loop), formula=really)
    nightloop(root, "enable", "--no-boot")
    for rounds in (1, 2):
        until(lambda rounds=rounds: (switches.read(root).rounds, switches.read(root).token) == (rounds, ""))
        assert notices(home) == []
        cli(root, "resume")
    until(lambda: notices(home))
    cli(root, "disable")
    [notice] = notices(home)
    assert (notice["event"], "nothing in 3 rounds" in notice["message"]) == ("stuck", True)


@pytest.mark.parametrize(
    ("command", "logged"),
    [(["no-such-program"], "no-such-program failed"), (["false"], "exit status 1"), (["sleep", "60"], "was ended")],
)
def test_a_notifier_that_fails_stops_nothing(root, home, monkeypatch, caplog, command, logged):
    monkeypatch.setattr(notify, "DEADLINE_SECONDS", 0.5 if "sleep" in command else 60)
    notify.notify(open_workspace(project(root, loop={"notify": command})), notify.Event.END, "Stopped.")
    assert logged in caplog.text
    assert processes_of(home) == []


def test_enable_estimates_its_end_from_the_measured_pace(root):
    search(project(root, **ENDLESS, budget={"trials": 104, "trial": "1h"}), trials=4, formula=really)
    workspace = open_workspace(root)
    state = read_search(workspace)
    # Two workers, ten seconds a trial, and a night's pause.
    for trial, start in zip(list(state.history.trials.values()), (100, 100, 50_000, 50_000), strict=True):
        state.history.trials[trial.id] = replace(trial, started=start, ended=start + 10)
    assert expected_seconds_left(workspace.config, state) == 100 * 5


def test_an_engine_that_the_service_failed_to_note_notes_itself(root, no_service):
    control.enable(make_workspace(root, budget={"trials": 1}), None, "", with_boot=False)
    with background(root, "engine") as engine:
        until(lambda: switches.read(root).engine_pid == engine.pid, seconds=60)


def test_a_broken_mlflow_is_reported_and_a_damaged_switch_leaves_nothing_running(root, home, cli):
    project(root, **ENDLESS)
    (root / "runs").mkdir()
    (root / "runs/mlflow.db").write_bytes(b"scribble" * 999)
    nightloop(root, "enable")
    until(lambda: "MLflow is behind" in cli(root, "logs"))
    progress(root)
    assert "not a database" in cli(root, "logs")
    assert "not a database" in " ".join(cli(root, "status").split())

    (root / ".nightloop/loop.db").write_bytes(b"scribble" * 999)
    cli(root, "disable")
    assert (processes_of(home), list((home / ".config/systemd/user").iterdir())) == ([], [])


def test_a_fault_is_logged_once_each_time_that_it_begins(root, cli, no_service, monkeypatch):
    cli(project(root), "enable", "--no-boot")
    faults = ["disk full", "disk full", None, "disk full"]

    def keep_the_engine_running(self):
        if not faults:
            switches.switch_off(root, "the test is over")
        elif fault := faults.pop(0):
            raise OSError(fault)

    monkeypatch.setattr(service._Service, "_keep_the_engine_running", keep_the_engine_running)
    monkeypatch.setattr(service, "POLL_SECONDS", 0)
    service._Service(open_workspace(root)).run()
    assert cli(root, "logs").count("service: disk full") == 2
