"""How fast `train` is beside one busy process: with its default threads, with every core, and with one thread.

python -m benchmarks.speed.threads [--tokens 200000] [--rounds 3]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from nightloop.orchestrator.workers.allocation import usable_cores
from nightloop.runs.templates import write_template


def training_seconds(workspace: Path, out: str, tokens: int, options: list[str]) -> float:
    """The seconds that a training's steps took."""
    command = [sys.executable, "-m", "nightloop", "-C", str(workspace), "train", "llama", "--json", "--out", out]
    command += ["--tokens", str(tokens), "--validations", "1", *options]
    outcome = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return outcome["cycles"][-1]["seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=200_000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    contestants = {"one thread": ["--threads", "1"], "default": [], "every core": ["--threads", str(usable_cores())]}
    seconds: dict[str, list[float]] = {name: [] for name in contestants}
    with tempfile.TemporaryDirectory() as folder, subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            workspace = write_template(Path(folder), "lm").parent
            for number in range(arguments.rounds):
                for name, options in contestants.items():
                    seconds[name].append(training_seconds(workspace, f"{name} {number}", arguments.tokens, options))
        finally:
            busy.kill()

    print("| Threads | Seconds | Times one thread's |\n|---|--:|--:|")
    for name, own in seconds.items():
        ratios = [mine / single for mine, single in zip(own, seconds["one thread"], strict=True)]
        print(f"| {name} | {median(own):.1f} | {median(ratios):.2f} |")


if __name__ == "__main__":
    main()
