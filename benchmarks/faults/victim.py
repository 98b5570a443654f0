"""The search that the faults strike, and the promises that it has to keep."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self, TypeVar

import psutil

from benchmarks.faults.searches import PROJECT_FILES, SEARCHES, random_idea
from nightloop.runs import switch as switches
from nightloop.runs.ledger.errors import backup_of
from nightloop.runs.ledger.ledger import open_ledger
from nightloop.runs.ledger.records import Trial
from nightloop.runs.mirror.client import connect
from nightloop.runs.workspace import Workspace
from nightloop.system.processes import is_alive
from tests.chat_stand_in import chat_stand_in

T = TypeVar("T")
PATIENCE_SECONDS = 120
SCORE_KEY = re.compile(r"score|starved_score|score_at_.+")
ROLES = {
    "engine": " engine",
    "service": " service",
    "mirror": "mirror.process_main",
    "raylet": "raylet/raylet ",
    "worker": "Actor",
    "agent": "orchestrator.agent",
}
"""How a process of each role is known: by these words near the start of its command line."""
LOG_LINES_SHOWN = 60


class BrokenPromiseError(Exception):
    """The search did not do what it promises."""


def require(kept: object, otherwise: str) -> None:
    if not kept:
        raise BrokenPromiseError(otherwise)


def until(condition: Callable[[], T], otherwise: str) -> T:
    """Wait for `condition` to give something true, and return that."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        require(time.monotonic() < deadline, otherwise)
        time.sleep(0.1)
    return result


class Victim:
    """A workspace on a small disk of its own, whose loop is on for as long as it is entered."""

    def __init__(self, folder: Path, task: str) -> None:
        self.root = folder / "disk" / "workspace"
        self.finished: dict[int, Trial] = {}
        """The finished trials at the last check."""
        self._task = task
        self._stack = ExitStack()
        self._clock_offset = folder / "clock"
        self._environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "TMPDIR": str(folder),
            "CLOCK_OFFSET": str(self._clock_offset),
            "PYTHONPATH": str(Path(__file__).with_name("clock")),
        }

    def __enter__(self) -> Self:
        self.root.parent.mkdir()
        subprocess.check_call(["mount", "-t", "tmpfs", "-o", "size=256m", "tmpfs", self.root.parent])
        self.root.mkdir()
        self._clock_offset.write_text("0")
        for name, text in PROJECT_FILES.items():
            (self.root / name).write_text(text)
        self.endpoint = self._stack.enter_context(chat_stand_in())
        self.endpoint.otherwise = lambda request: random_idea(self._task)
        self.write_config("Survive.")
        self.workspace = Workspace(self.root)
        self.nightloop("enable", "--no-boot")
        return self

    def __exit__(self, error_type: type | None, *details: object) -> None:
        if error_type:
            print(*self._read_log().splitlines()[-LOG_LINES_SHOWN:], sep="\n", file=sys.stderr)
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._stack.close()
        subprocess.check_call(["umount", "--lazy", self.root.parent])

    @property
    def switch(self) -> switches.Switch:
        return switches.read(self.root)

    def write_config(self, goal: str) -> None:
        agent = {"url": self.endpoint.url, "model": "stand-in"}
        loop = {"every": "3s", "agent": agent, "max_rounds": 10**6, "max_tokens": 10**9}
        rest = {"goal": goal, "workers": {"count": 2, "gpus": 0}, "loop": loop}
        (self.root / "loop.yaml").write_text(json.dumps(SEARCHES[self._task] | rest, indent=1))

    def shift_clock(self, seconds: int) -> None:
        draft = self._clock_offset.with_suffix(".new")
        draft.write_text(str(int(self._clock_offset.read_text()) + seconds))
        draft.replace(self._clock_offset)

    def nightloop(self, *words: str) -> str:
        """Run a command, which has to succeed, and return its warnings."""
        command = [sys.executable, *switches.PROGRAM, "-C", self.root, *words]
        done = subprocess.run(command, env=self._environment, capture_output=True, text=True, timeout=600)
        require(done.returncode == 0 and "Traceback" not in done.stderr, f"`{words[0]}` failed: {done.stderr}")
        return done.stderr

    def processes(self, role: str | None = None) -> list[psutil.Process]:
        """The search's processes, or those with this role. The process table is our own, so no other is in it."""
        found = []
        for process in psutil.process_iter(["cmdline"]):
            if process.pid in (1, os.getpid()) or not is_alive(process):
                continue
            command_line = " ".join(process.info["cmdline"] or ())
            if role is None or ROLES[role] in command_line[:200]:
                found.append(process)
        return found

    def store_in_use(self) -> Path:
        """The file of MLflow's store, once there is one."""
        until(self.workspace.mlflow.is_file, "MLflow's store never came back")
        return self.workspace.mlflow

    def require_nothing_lost(self) -> None:
        """No finished trial has been lost, changed or doubled, and no candidate has been blamed."""
        with open_ledger(self.workspace.ledger) as ledger:
            trials = ledger.history().trials
        require(self.finished.items() <= trials.items(), "a finished trial was lost or changed")
        distinct = {(trial.candidate, trial.seed, trial.budget) for trial in trials.values()}
        require(len(distinct) == len(trials), "a trial was doubled")
        blamed = [trial.reason for trial in trials.values() if trial.at_fault]
        require(not blamed, f"a candidate was blamed: {blamed}")
        self.finished = {number: trial for number, trial in trials.items() if trial.state.finished}

    def require_progress(self) -> None:
        """Another trial gets a score, under one service and one engine."""
        self.require_nothing_lost()
        until(self._has_a_new_score, "the search has not gone on")
        self.require_nothing_lost()
        for role in ("service", "engine"):
            require(len(self.processes(role)) <= 1, f"the loop's {role} runs twice")

    def require_a_clean_end(self) -> None:
        """After `disable` no process is left, and MLflow and the backup agree with the ledger."""
        self.nightloop("disable")
        until(lambda: not self.processes(), "processes are left")
        self.require_nothing_lost()
        for name, text in PROJECT_FILES.items():
            require((self.root / name).read_text() == text, f"a trial changed the project's {name}")
        _, heading, traceback = self._read_log().partition("Traceback")
        require(not heading, f"the log has a traceback{traceback[:4000]}")
        until(lambda: "behind" not in self.nightloop("run", "--trials", str(len(self.finished))), "MLflow stays behind")
        self._require_a_true_mirror()
        with open_ledger(backup_of(self.workspace.ledger)) as backup:
            backup.check()
            require(len(backup.finished()) == len(self.finished), "the backup is behind")

    def _require_a_true_mirror(self) -> None:
        client = connect(self.workspace)
        runs = client.search_runs([client.get_experiment_by_name("search").experiment_id], max_results=50_000)
        require(all(run.info.status != "RUNNING" for run in runs), "an MLflow run is stuck")
        logged = []
        for run in runs:
            if "trial" in run.data.tags:
                scores = [value for key, value in run.data.metrics.items() if SCORE_KEY.fullmatch(key)]
                require(len(scores) <= 1, "an MLflow run has two scores")
                logged.append((int(run.data.tags["trial"]), next(iter(scores), None)))
        recorded = [(number, trial.score) for number, trial in self.finished.items()]
        require(sorted(logged) == recorded, "MLflow differs from the ledger")

        with open_ledger(self.workspace.ledger) as ledger:
            champion = ledger.history().champion()
        candidates = [run.data.tags["candidate"] for run in runs if run.data.tags["kind"] == "candidate"]
        tried = {trial.candidate for trial in self.finished.values()}
        require(sorted(candidates) == sorted(tried), "MLflow does not hold each candidate once")
        for run in runs:
            is_champions = champion is not None and run.data.tags["candidate"] == champion.id
            require((run.data.tags["standing"] == "champion") == is_champions, "MLflow has another champion")

    def _has_a_new_score(self) -> bool:
        """Since the last check. It is asked ten times a second, so it loads only the new trials."""
        switch = self.switch
        require(switch.enabled, f"the loop went off: {switch.why}")
        with open_ledger(self.workspace.ledger) as ledger:
            new = [ledger.finished_trial(number) for number, _ in ledger.finished() if number not in self.finished]
        return any(trial.score is not None for _, trial, _ in new)

    def _read_log(self) -> str:
        return Path(switches.path_in(self.root, "loop.log")).read_text()
