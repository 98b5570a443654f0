"""The faults. Each takes the victim, and a number from 0 to 1 that says how long it lasts or how hard it hits."""

import shutil
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial

import psutil

from benchmarks.faults.victim import Victim, until

LONGEST_SECONDS = 4


def kill(role: str, victim: Victim, share: float) -> None:
    found = until(lambda: victim.processes(role), f"there is no {role} to kill")
    with suppress(psutil.NoSuchProcess):
        found[int(share * len(found))].kill()
    if role == "service":
        until(lambda: not victim.processes("service"), "the service survived")
        victim.nightloop("resume")  # as the boot service would


def cut_the_power(victim: Victim, share: float) -> None:
    while processes := victim.processes():
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    victim.nightloop("resume")


def fill_the_disk(victim: Victim, share: float) -> None:
    end, filler = time.monotonic() + 1 + share * LONGEST_SECONDS, victim.root.parent / "filler"
    with filler.open("wb", buffering=0) as file:
        while time.monotonic() < end:
            try:
                file.write(bytes(2**20))
            except OSError:
                time.sleep(0.005)  # and whatever is freed is taken too
    filler.unlink()


def lock_mlflow(victim: Victim, share: float) -> None:
    with closing(sqlite3.connect(victim.store_in_use(), timeout=60, isolation_level=None)) as store:
        store.execute("BEGIN EXCLUSIVE")
        time.sleep(share * LONGEST_SECONDS)


def delete_mlflow(victim: Victim, share: float) -> None:
    victim.store_in_use().unlink()
    if share > 0.5:
        shutil.rmtree(victim.workspace.search / "artifacts", ignore_errors=True)


def hide_mlflow(victim: Victim, share: float) -> None:
    """As when its volume is gone for a while: there is something else at its path."""
    store, away = victim.store_in_use(), victim.root.parent / "away.db"
    store.rename(away)
    with suppress(FileExistsError):
        store.mkdir()
        time.sleep(share * LONGEST_SECONDS)
        store.rmdir()
        away.rename(store)


def jump(sense: int, victim: Victim, share: float) -> None:
    victim.shift_clock(sense * round(10 ** (1 + 6 * share)))  # from seconds to months


def race(victim: Victim, share: float) -> None:
    def after(seconds: float, *words: str) -> None:
        time.sleep(seconds)
        victim.nightloop(*words)

    with ThreadPoolExecutor(3) as pool:  # `enable` takes longer to load
        runs = [pool.submit(after, 0, "enable", "--no-boot") for _ in range(2)] + [
            pool.submit(after, 3 * share, "disable")
        ]
    for run in runs:
        run.result()
    if not victim.switch.enabled:
        until(lambda: not victim.processes(), "the loop is off, and processes are left")
        victim.nightloop("enable", "--no-boot")


def edit_the_config(victim: Victim, share: float) -> None:
    victim.write_config(goal := f"Reach {share}.")
    until(lambda: goal in victim.switch.brief, "the new goal never reached the brief")


def break_the_config(victim: Victim, share: float) -> None:
    config = victim.root / "loop.yaml"
    text = config.read_text()
    config.write_text([text[: len(text) // 3] + "\t[", "", text.replace("budget", "budgte")][int(3 * share)])
    kill("engine", victim, share)  # so that a new one has to start with it
    victim.require_progress()
    config.write_text(text)


FAULTS: dict[str, Callable[[Victim, float], None]] = {
    **{
        f"kill -9 of {'a' if role == 'worker' else 'the'} {role}": partial(kill, role)
        for role in ("engine", "service", "worker", "raylet", "mirror")
    },
    "kill -9 of everything": cut_the_power,
    "full disk": fill_the_disk,
    "MLflow's store locked": lock_mlflow,
    "MLflow's store deleted": delete_mlflow,
    "MLflow's store unreachable": hide_mlflow,
    "clock forward": partial(jump, 1),
    "clock back": partial(jump, -1),
    "enable and disable in a race": race,
    "loop.yaml edited": edit_the_config,
    "loop.yaml broken": break_the_config,
}
