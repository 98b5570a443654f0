"""The commands that start, stop or need a server, and `restore`, on their usual input and on one ten times as large.

python -m benchmarks.speed.services [--keep DIR]

Each runs as a user runs it. No boot service is registered. Some two minutes.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks.speed.command_inputs import folder_of, nightloop
from benchmarks.speed.commands import HEADERS, SCALES, figures
from benchmarks.timing import print_table
from nightloop.runs.backup import Backups
from nightloop.runs.ledger.ledger import open_ledger
from nightloop.runs.views.read import read_search
from nightloop.runs.workspace import Workspace
from tests.chat_stand_in import chat_stand_in

RECORDS = 1000
SEEDS = 2
ANSWER = "A neuron passes its signal on through synapses. " * 40
POLL_SECONDS = 0.1
PATIENCE_SECONDS = 120


class Lap(NamedTuple):
    title: str
    usual_input: str
    seconds: float


Timer = Callable[[Path, int], Iterator[Lap]]
"""Times some commands, given the folder of all inputs and the scale."""


def loop(inputs: Path, scale: int) -> Iterator[Lap]:
    with _copy_of(inputs, "flat", scale) as folder:
        try:
            began = time.perf_counter()
            yield Lap("`enable --no-boot`", "1,000 trials", _seconds_of(folder, "enable", "--no-boot"))
            while not read_search(Workspace(folder), top=1).trials_by_state["running"]:
                if time.perf_counter() > began + PATIENCE_SECONDS:
                    raise RuntimeError("The loop began no trial.")
                time.sleep(POLL_SECONDS)
            yield Lap("`enable`, until a trial runs", "1,000 trials", time.perf_counter() - began)
        finally:
            seconds = _seconds_of(folder, "disable")
        yield Lap("`disable`", "1,000 trials", seconds)


def ui(inputs: Path, scale: int) -> Iterator[Lap]:
    with _copy_of(inputs, "flat", scale) as folder:
        yield Lap("`ui`, until its page, with MLflow to rebuild", "1,000 trials", _seconds_to_page(folder))
        yield Lap("`ui`, until its page", "1,000 trials", _seconds_to_page(folder))


def restore(inputs: Path, scale: int) -> Iterator[Lap]:
    with _copy_of(inputs, "flat", scale) as folder:
        path = Workspace(folder).ledger
        with open_ledger(path) as ledger:
            Backups(path, ledger).take()
        path.write_text("This is no ledger.")
        yield Lap("`restore`", "1,000 trials", _seconds_of(folder, "restore"))


def teacher(inputs: Path, scale: int) -> Iterator[Lap]:
    with _copy_of(inputs, "none", 1) as folder, chat_stand_in() as endpoint:
        endpoint.otherwise = ANSWER
        words = ["teacher", "--url", endpoint.url, "--model", "stand-in", "--count", str(RECORDS * scale)]
        yield Lap("`teacher`, with instant answers", "1,000 records", _seconds_of(folder, *words))
        yield Lap("`teacher`, with nothing missing", "1,000 records", _seconds_of(folder, *words))


def compare(inputs: Path, scale: int) -> Iterator[Lap]:
    with _copy_of(inputs, "flat", 1) as folder:
        words = ["compare", "champion", "rnn", "--tokens", "512", "--seeds", str(SEEDS * scale)]
        yield Lap("`compare`, with one step a trial", "4 trials", _seconds_of(folder, *words))
        yield Lap("`compare`, with its trials done", "4 trials", _seconds_of(folder, *words))


TIMERS: tuple[Timer, ...] = (loop, ui, restore, teacher, compare)


@contextmanager
def _copy_of(inputs: Path, kind: str, scale: int) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        yield shutil.copytree(folder_of(inputs, kind, scale), Path(scratch, kind))


def _seconds_of(folder: Path, *words: str) -> float:
    began = time.perf_counter()
    nightloop(folder, *words)
    return time.perf_counter() - began


def _seconds_to_page(folder: Path) -> float:
    began = time.perf_counter()
    command = [sys.executable, "-u", "-m", "nightloop", "-C", str(folder), "ui", "--no-browser"]
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            link = next(line for line in server.stdout if re.match(r"http://127\.0\.0\.1:", line))
            without_proxy.open(link.strip()).close()
            return time.perf_counter() - began
        finally:
            server.terminate()


def _rows(inputs: Path) -> Iterator[list[str]]:
    for timer in TIMERS:
        at_each_scale = [list(timer(inputs, scale)) for scale in SCALES]
        for usual, larger in zip(*at_each_scale, strict=True):
            yield [usual.title, usual.usual_input, *figures(usual.seconds, larger.seconds)]


def main(folder: Path) -> None:
    """Print the table. The inputs are made in a new folder within this one, or found there."""
    print_table("Commands with a server.", HEADERS, _rows(folder / "command-inputs"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the inputs there, for the next run")
    with tempfile.TemporaryDirectory() as scratch:
        main((parser.parse_args().keep or Path(scratch)).resolve())
