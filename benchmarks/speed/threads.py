"""How long training steps take on the free cores, as in `train`, and on every core: alone, and beside a busy process.

python -m benchmarks.speed threads
"""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from benchmarks.timing import print_table, ratio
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
STEPS = 50
ROUNDS = 7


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


@contextmanager
def one_busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            yield
        finally:
            busy.kill()


def against_one_thread(learner: LocalLearner) -> list[str]:
    """The time on the free cores and on every core, each over that on one."""
    rounds = [[seconds_for(learner, STEPS, threads) for threads in (1, None, usable_cores())] for _ in range(ROUNDS)]
    single, *others = zip(*rounds, strict=True)
    return [f"{ratio(seconds, single):.2f}" for seconds in others]


def main() -> None:
    model = build(load(ANCHORS["llama"].path, vocab_size=VOCAB_SIZE, context=CONTEXT))
    learner = LocalLearner.following(RECIPE, model, Hardware.take(threads=1), VOCAB_SIZE)
    seconds_for(learner, steps=2, threads=1)  # to warm up

    alone = against_one_thread(learner)
    with one_busy_process():
        beside = against_one_thread(learner)
    print_table(
        f"The time of {STEPS} steps of `llama`, over that on one thread.",
        ["Machine", "On the free cores", "On every core"],
        [["Idle", *alone], ["With one busy process", *beside]],
    )
