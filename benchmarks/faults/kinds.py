"""The faults. Each takes the victim, and a `severity` from 0 to 1 that says how long it lasts or how hard it hits."""

import os
import shutil
import sqlite3
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial

import psutil

from benchmarks.faults.victim import Victim, until
from nightloop.orchestrator.workers.deadlines import LONG_GAP_SECONDS

LONGEST_SECONDS = 4


def kill(role: str, victim: Victim, severity: float) -> None:
    """Kill one process with this role. If there are several, `severity` picks it."""
    found = until(lambda: victim.processes(role), f"there is no {role} to kill")
    with suppress(psutil.NoSuchProcess):
        found[int(severity * len(found))].kill()
    if role == "service":
        until(lambda: not victim.processes("service"), "the service survived")
        victim.nightloop("resume")  # as the boot service would


def cut_the_power(victim: Victim, severity: float) -> None:
    while processes := victim.processes():
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    victim.nightloop("resume")


def pause_the_machine(victim: Victim, severity: float) -> None:
    """Stop every process for a while, as when a laptop sleeps or a virtual machine is moved."""
    stopped: set[psutil.Process] = set()
    while running := set(victim.processes()) - stopped:  # any of them may be starting another
        for process in running:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        stopped |= running
    time.sleep(LONG_GAP_SECONDS + severity * LONGEST_SECONDS)
    for process in stopped:
        with suppress(psutil.NoSuchProcess):
            process.resume()


def keep_the_machine_busy(victim: Victim, severity: float) -> None:
    """Run two other programs for each core."""
    others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2 * os.cpu_count())]
    time.sleep(1 + severity * LONGEST_SECONDS)
    for other in others:
        other.kill()
        other.wait()


def fail_the_endpoint(victim: Victim, severity: float) -> None:
    """Have the agent's model give one of the usual bad answers to its next request."""
    answers = [(500, {}, "overloaded"), (429, {"Retry-After": "1"}, "slow down"), "That is all."]
    victim.endpoint.plan.append(answers[int(severity * len(answers))])


def fill_the_disk(victim: Victim, severity: float) -> None:
    end = time.monotonic() + 1 + severity * LONGEST_SECONDS
    filler = victim.root.parent / "filler"
    with filler.open("wb", buffering=0) as file:
        while time.monotonic() < end:
            try:
                file.write(bytes(2**20))
            except OSError:
                time.sleep(0.005)  # and whatever is freed is taken too
    filler.unlink()


def lock_mlflow(victim: Victim, severity: float) -> None:
    with closing(sqlite3.connect(victim.store_in_use(), timeout=60, isolation_level=None)) as store:
        store.execute("BEGIN EXCLUSIVE")
        time.sleep(severity * LONGEST_SECONDS)


def delete_mlflow(victim: Victim, severity: float) -> None:
    victim.store_in_use().unlink()
    if severity > 0.5:
        shutil.rmtree(victim.workspace.search / "artifacts", ignore_errors=True)


def hide_mlflow(victim: Victim, severity: float) -> None:
    """Put something else at the store's path, as when its volume is gone for a while."""
    store = victim.store_in_use()
    away = victim.root.parent / "away.db"
    store.rename(away)
    with suppress(FileExistsError):  # the mirror was quicker, and is making a new store
        store.mkdir()
        time.sleep(severity * LONGEST_SECONDS)
        store.rmdir()
        away.rename(store)


def jump_the_clock(direction: int, victim: Victim, severity: float) -> None:
    victim.shift_clock(direction * round(10 ** (1 + 6 * severity)))  # from seconds to months


def race_enable_and_disable(victim: Victim, severity: float) -> None:
    def after(seconds: float, *words: str) -> None:
        time.sleep(seconds)
        victim.nightloop(*words)

    with ThreadPoolExecutor(3) as pool:
        runs = [
            pool.submit(after, 0, "enable", "--no-boot"),
            pool.submit(after, 0, "enable", "--no-boot"),
            pool.submit(after, 3 * severity, "disable"),  # later, since `enable` takes longer to load
        ]
    for run in runs:
        run.result()
    if not victim.switch.enabled:
        until(lambda: not victim.processes(), "the loop is off, and processes are left")
        victim.nightloop("enable", "--no-boot")


def edit_the_config(victim: Victim, severity: float) -> None:
    goal = f"Reach {severity}."
    victim.write_config(goal)
    until(lambda: goal in victim.switch.brief, "the new goal never reached the brief")


def break_the_config(victim: Victim, severity: float) -> None:
    config = victim.root / "loop.yaml"
    text = config.read_text()
    cut_short = text[: len(text) // 3] + "\t["
    misspelt = text.replace("workers", "wrokers")
    broken_texts = [cut_short, "", misspelt]
    config.write_text(broken_texts[int(severity * len(broken_texts))])
    kill("engine", victim, severity)  # so that a new one has to start with it
    victim.require_progress()
    config.write_text(text)


FAULTS: dict[str, Callable[[Victim, float], None]] = {
    "kill -9 of the engine": partial(kill, "engine"),
    "kill -9 of the service": partial(kill, "service"),
    "kill -9 of a worker": partial(kill, "worker"),
    "kill -9 of the raylet": partial(kill, "raylet"),
    "kill -9 of the mirror": partial(kill, "mirror"),
    "kill -9 of the agent": partial(kill, "agent"),
    "kill -9 of everything": cut_the_power,
    "machine paused": pause_the_machine,
    "machine busy": keep_the_machine_busy,
    "the agent's endpoint fails": fail_the_endpoint,
    "full disk": fill_the_disk,
    "MLflow's store locked": lock_mlflow,
    "MLflow's store deleted": delete_mlflow,
    "MLflow's store unreachable": hide_mlflow,
    "clock forward": partial(jump_the_clock, 1),
    "clock back": partial(jump_the_clock, -1),
    "enable and disable in a race": race_enable_and_disable,
    "loop.yaml edited": edit_the_config,
    "loop.yaml broken": break_the_config,
}
