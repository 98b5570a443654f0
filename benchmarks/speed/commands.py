"""Every command that does not train, and the notebook API, on its usual input and on one ten times as large.

python -m benchmarks.speed.commands [WORD ...] [--cpu-time] [--keep DIR]

Each runs as a user runs it, in a process of its own, and the slowest come first. Under four minutes.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks.speed.command_inputs import folder_of
from benchmarks.timing import print_table
from nightloop.runs.mirror.client import NO_OUTSIDE_CONTACT

SCALES = (1, 10)
HEADERS = ("Command", "Usual input", "Seconds", "On ten times that", "Growth")
ROUNDS = 3
ENOUGH_SECONDS = 0.6
"""A command that has taken so long in all gets no further round."""
USUAL_INPUTS = {
    "flat": "1,000 trials",
    "ladder": "1,000 on a ladder",
    "project": "100 new files",
    "edited": "100 files, one changed",
    "trials": "1,000 trials",
    "sweep": "10 parameters",
    "setting": "4 layers",
    "text": "2 MB",
    "connectome": "110,000 edges",
    "model": "4 layers",
    "none": "",
}
_OPEN_SEARCH = "import nightloop.api; search = nightloop.api.open_search()"
_CLIENT = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "benchmark", "version": "1"}}
_ASK_FOR_THE_BRIEF = [
    {"id": 1, "method": "initialize", "params": _CLIENT},
    {"method": "notifications/initialized"},
    {"id": 2, "method": "tools/call", "params": {"name": "brief", "arguments": {}}},
]


@dataclass(frozen=True, kw_only=True)
class Command:
    """One row of the table."""

    title: str
    arguments: Sequence[str]
    """Those of Python."""
    input: str
    changes_it: bool = False
    """If so, each round gets a fresh copy of the input."""
    requests: Sequence[dict[str, object]] = ()
    """What an MCP client sends it."""


def cli(line: str, input: str, changes_it: bool = False, requests: Sequence[dict[str, object]] = ()) -> Command:
    arguments = ["-m", "nightloop", *shlex.split(line)]
    return Command(title=f"`{line}`", arguments=arguments, input=input, changes_it=changes_it, requests=requests)


def python(code: str, input: str) -> Command:
    script = f"{_OPEN_SEARCH}; {code}" if code.startswith("search.") else code
    return Command(title=f"`{code}`", arguments=["-c", script], input=input)


ON_EITHER_SEARCH = ("status", "leaderboard", "trials", "show champion", "report --no-test", "brief")
COMMANDS = [
    *(cli(line, search) for line in ON_EITHER_SEARCH for search in ("flat", "ladder")),
    *(cli("submit gpt2", search, changes_it=True) for search in ("flat", "ladder")),
    cli("leaderboard --csv", "flat"),
    cli("leaderboard --json", "flat"),
    cli("trials --json", "flat"),
    cli("verdicts", "flat"),
    cli("checkout champion --out champion", "flat", changes_it=True),
    cli("note hello", "flat", changes_it=True),
    cli("wait", "flat"),
    cli("rounds", "flat"),
    cli("logs", "flat"),
    cli("mcp", "flat", requests=_ASK_FOR_THE_BRIEF),
    cli("setting check champion", "flat"),
    python("search.champion()", "ladder"),
    python("search.leaderboard()", "flat"),
    python("search.trials()", "flat"),
    python("search.curve(1)", "flat"),
    *(cli("submit", project, changes_it=True) for project in ("project", "edited")),
    cli("import trials.csv", "trials", changes_it=True),
    cli("import study.db", "trials", changes_it=True),
    cli("init --from sweep.yaml", "sweep", changes_it=True),
    cli("setting check model.json", "setting"),
    cli("setting show model.json", "setting"),
    cli("setting distance model.json gpt2", "setting"),
    cli("setting export model.json", "setting"),
    cli("data prepare", "text", changes_it=True),
    cli("connectome build edges.csv --out new.graph", "connectome", changes_it=True),
    cli("connectome inspect made.graph", "connectome"),
    cli("connectome shuffle made.graph --out new.graph", "connectome", changes_it=True),
    cli("connectome spread made.graph", "connectome"),
    cli("eval model", "model"),
    cli("generate model --prompt The --max-tokens 1", "model"),
    cli("export model --out exported", "model", changes_it=True),
    cli("--help", "none"),
    cli("init", "none", changes_it=True),
    cli("doctor", "none"),
    cli("anchors", "none"),
    cli("setting schema", "none"),
    cli("setting distance --all", "none"),
    python("import nightloop.api", "none"),
    python("import mlflow", "none"),
    python("import torch", "none"),
]


def run(command: Command, folder: Path) -> None:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = os.environ | NO_OUTSIDE_CONTACT
    with subprocess.Popen([sys.executable, *command.arguments], cwd=folder, env=environment, **pipes) as process:
        for request in command.requests:
            print(json.dumps({"jsonrpc": "2.0", **request}), file=process.stdin, flush=True)
            if "id" in request and json.loads(process.stdout.readline())["result"].get("isError"):
                raise RuntimeError(f"{command.title} refused {request}")
        _, errors = process.communicate()
    if process.returncode:
        raise RuntimeError(f"{command.title} failed in {folder}: {errors}")


def seconds_of(command: Command, folder: Path, clock: Callable[[], float]) -> float:
    laps: list[float] = []
    while len(laps) < ROUNDS and sum(laps) < ENOUGH_SECONDS:
        with tempfile.TemporaryDirectory(dir=folder.parent) as copy:
            if command.changes_it:
                shutil.copytree(folder, copy, dirs_exist_ok=True)
            began = clock()
            run(command, Path(copy) if command.changes_it else folder)
            laps.append(clock() - began)
    return median(laps)


def cpu_time_of_children() -> float:
    times = os.times()
    return times.children_user + times.children_system


def main(folder: Path, commands: Sequence[Command] = COMMANDS, clock: Callable[[], float] = time.perf_counter) -> None:
    """Print the table. The inputs are made in a new folder within this one, or found there."""
    timed = []
    for command in commands:
        scales = SCALES[:1] if command.input == "none" else SCALES
        inputs = [folder_of(folder / "command-inputs", command.input, scale) for scale in scales]
        seconds = [seconds_of(command, input, clock) for input in inputs]
        print(command.title, command.input, *figures(*seconds), file=sys.stderr)  # the table has to wait for all
        timed.append((command, seconds))
    timed.sort(key=lambda row: row[1][-1], reverse=True)
    rows = [[command.title, USUAL_INPUTS[command.input], *figures(*seconds)] for command, seconds in timed]
    print_table("Commands.", HEADERS, rows)


def figures(usual: float, larger: float | None = None) -> list[str]:
    if larger is None:
        return [f"{usual:.2f}", "", ""]
    return [f"{usual:.2f}", f"{larger:.2f}", f"{larger / usual:.1f}×"]


def _main_with_options() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", help="only the commands that contain one of these, or read that input")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the inputs there, for the next run")
    options = parser.parse_args()
    chosen = [
        command
        for command in COMMANDS
        if not options.words or any(word in command.title or word == command.input for word in options.words)
    ]
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).resolve()
        main(folder, chosen, clock=cpu_time_of_children if options.cpu_time else time.perf_counter)


if __name__ == "__main__":
    _main_with_options()
