"""How much sooner our best start reaches the score that transformers' NanoChat gets in 240 s.

python -m benchmarks.speed.learning [--data PATH ...] [--peer DEPTH RATE BATCH] ... [--known SCORE]

Both have one thread and a clock of CPU time. A schedule is laid over its budget, so each budget is a training of its
own, and the crossing is interpolated in the logarithm of time.
"""

import argparse
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.cpu_trial import WINDOWS, cpu_trial
from benchmarks.speed.nanochat import Peer
from nightloop.config.budget import Budget
from nightloop.config.defaults import FOR_CPU
from nightloop.config.recipe import Recipe
from nightloop.runs.views.format import format_scores
from nightloop.runs.workspace import Workspace
from nightloop.tasks.lm.ready import prepare_task
from nightloop.training.data.baselines import count_baselines
from nightloop.training.data.corpus import Corpus
from nightloop.training.device import Hardware

BEST_START = "recall"
OUR_SECONDS = (5, 10, 20, 40, 80, 160, 240)
PEER_SECONDS = 240
PEERS = (
    Peer(depth=1, rate=0.01, batch=4),
    Peer(depth=2, rate=0.007, batch=4),
    Peer(depth=2, rate=0.02, batch=2),
    Peer(depth=4, rate=0.01, batch=2),
)


def main(data: Sequence[str] = ("builtin",), peers: Sequence[Peer] = PEERS, known: Sequence[float] = ()) -> None:
    hardware = Hardware.take(threads=1)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "loop.yaml").write_text(json.dumps({"task": {"kind": "lm", "data": list(data)}}))
        corpus = prepare_task(Workspace(Path(folder)), report=lambda text: None).corpus
        print(f"\nTime to a score. Baselines: {format_scores(count_baselines(corpus, WINDOWS))}.")
        peer_scores = list(known)
        for peer in peers:
            peer_scores.append(peer.score(corpus, WINDOWS, PEER_SECONDS, hardware))
            print(f"{peer}, {PEER_SECONDS} s: {peer_scores[-1]:.3f}", flush=True)
        goal = min(peer_scores)
        print(_verdict(goal, _train_until(goal, corpus)))


def _train_until(goal: float, corpus: Corpus) -> list[float]:
    """Our scores at ever longer budgets, each with the recipe that a search would start from."""
    scores: list[float] = []
    for seconds in OUR_SECONDS:
        defaults = FOR_CPU.fitted(Budget(trial=seconds), WINDOWS.window - 1, corpus.count("train"))
        scores.append(cpu_trial(BEST_START, Recipe.from_params(defaults.recipe), corpus.folder, seconds).score)
        print(f"`{BEST_START}`, {seconds} s: {scores[-1]:.3f}", flush=True)
        if scores[-1] <= goal:
            break
    return scores


def _verdict(goal: float, scores: list[float]) -> str:
    if scores[-1] > goal:
        return f"`{BEST_START}` does not reach {goal:.3f}."
    if len(scores) == 1:
        return f"`{BEST_START}` reaches {goal:.3f} over {PEER_SECONDS / OUR_SECONDS[0]:.0f} times sooner."
    after, before = scores[-1], scores[-2]
    longer, shorter = OUR_SECONDS[len(scores) - 1], OUR_SECONDS[len(scores) - 2]
    seconds = np.exp(np.interp(goal, [after, before], np.log([longer, shorter])))
    return f"`{BEST_START}` reaches {goal:.3f} in {seconds:.0f} s, {PEER_SECONDS / seconds:.1f} times sooner."


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", nargs="+", default=["builtin"], help="as in task.data, with full paths")
    parser.add_argument("--peer", nargs=3, action="append", type=float, metavar=("DEPTH", "RATE", "BATCH"))
    parser.add_argument("--known", nargs="+", type=float, default=(), help="the peer's scores from earlier runs")
    options = parser.parse_args()
    chosen = [Peer(depth=int(depth), rate=rate, batch=int(batch)) for depth, rate, batch in options.peer or ()]
    main(options.data, chosen if chosen or options.known else PEERS, options.known)
