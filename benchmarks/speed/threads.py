"""How long training steps take beside one busy process: on the free cores, as in `train`, on every core, and on one.

python -m benchmarks.speed.threads [--steps 50] [--rounds 7]
"""

import argparse
import subprocess
import sys
import time
from statistics import median

import torch

from nightloop.config.recipe import Recipe
from nightloop.models.anchors import ANCHORS
from nightloop.models.compiler import build
from nightloop.models.files import load
from nightloop.orchestrator.workers.allocation import usable_cores
from nightloop.training.device import Hardware
from nightloop.training.learner import LocalLearner
from nightloop.training.threads import ThreadGovernor

VOCAB_SIZE = 1024
CONTEXT = 511
RECIPE = Recipe(batch=2)


def seconds_for(learner: LocalLearner, steps: int, threads: int | None) -> float:
    """The time that the steps take on so many threads, or else on those that the governor gives."""
    windows = torch.randint(VOCAB_SIZE, (RECIPE.batch, CONTEXT + 1))
    torch.set_num_threads(threads or usable_cores())
    governor = None if threads else ThreadGovernor(most=usable_cores())
    began = time.monotonic()
    for _ in range(steps):
        learner.step(windows, CONTEXT, rate=0.1)
        if governor:
            governor.adjust()
    return time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()

    model = build(load(ANCHORS["llama"].path, vocab_size=VOCAB_SIZE, context=CONTEXT))
    learner = LocalLearner.following(RECIPE, model, Hardware.take(threads=1), VOCAB_SIZE)
    seconds_for(learner, steps=2, threads=1)  # to warm up

    contestants = {"One": 1, "The free cores": None, "Every core": usable_cores()}
    seconds: dict[str, list[float]] = {name: [] for name in contestants}
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            for _ in range(arguments.rounds):
                for name, threads in contestants.items():
                    seconds[name].append(seconds_for(learner, arguments.steps, threads))
        finally:
            busy.kill()

    print("| Threads | Time over one thread's, median | In each round |\n|---|--:|---|")
    for name, own in seconds.items():
        ratios = [mine / single for mine, single in zip(own, seconds["One"], strict=True)]
        print(f"| {name} | {median(ratios):.2f} | {', '.join(f'{ratio:.2f}' for ratio in ratios)} |")


if __name__ == "__main__":
    main()
