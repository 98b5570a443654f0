"""Whether lock groups help: the three weights, one at a time, for the exact walk, and all groups or none for `auto`.

    python -m benchmarks.locks         # six minutes on two cores
    python -m benchmarks.locks auto    # on the table of real trials; a minute

The tuning landscapes have ten fields, seven of them locked. In the whole language most fields are free, and default
mode must serve them all, so a second problem walks from the anchors with every edit allowed.
"""

import math
import random
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from statistics import fmean

from benchmarks.problems import FAMILIES, USUAL
from benchmarks.replay import replay
from benchmarks.search import cell, instance, print_header, print_row, search
from nightloop.config.loop_yaml import Config
from nightloop.models.anchors import ANCHORS
from nightloop.models.files import load
from nightloop.search.design import Design
from nightloop.search.proposal import proposal_of
from nightloop.search.proposers.features import LOG_UNIT, setting_features
from nightloop.search.proposers.mcmc import walk
from nightloop.search.walk.moves import Moves

STARTS = ("llama", "gpt2", "mixtral", "mamba", "rnn")
TRIED = {"entry_weight": (0.02, 0.05, 0.1, 0.3, 1), "weak_weight": (0.03, 0.3), "inner_steps": (2, 8)}
TRIALS = 100
NOISE = 0.02
BEST_FLOPS = 6e5
TABLE_TRIALS = 25
TABLE_SEEDS = 40


def regret(locks: dict | None, seed: int) -> float:
    """The mean of the regrets after 50 and 100 trials, on one of the tuning landscapes. None means no locks."""
    landscape, family = divmod(seed, len(FAMILIES))
    name = instance(FAMILIES[family], landscape, held_out=False)
    method = "MCMC" if locks else "MCMC, no locks"
    regrets = search(name, method, seed, confirm=False, trials=TRIALS, lock_options=locks)
    return fmean([regrets[50], regrets[100]])


@cache
def effect(feature: str, seed: int) -> float:
    """What a feature adds to the score. Most do a little harm, and a few do much good."""
    rng = random.Random(f"{feature} {seed}")
    deviation = 0.1 if rng.random() < 0.3 else 0.02
    return rng.gauss(0.02, deviation)


def gain(locks: dict | None, seed: int) -> float:
    """What a walk gains, in hundredths, where every feature has a random effect and one amount of compute is best."""
    config = Config(task={"kind": "lm"}, search={"seed": seed, "locks": locks or {"builtin": False}})
    start = Design(load(ANCHORS[STARTS[seed % len(STARTS)]].path), USUAL)
    moves = Moves(config.search.locks, [start], config.task.context)
    noise = random.Random(seed)

    def truth(candidate):
        features = setting_features(moves.design(candidate).setting, config.task.context)
        size_penalty = 0.5 * (features["flops"] - math.log(BEST_FLOPS) / LOG_UNIT) ** 2
        return size_penalty + sum(effect(name, seed) * min(1, value) for name, value in features.items())

    def score(candidate, trial):
        return truth(candidate) + noise.gauss(0, NOISE)

    def propose(situation):
        if not situation.history.trials:
            return proposal_of(situation, start, "start", "start")
        return walk(situation)

    *_, history = replay(config, [("", start)], moves, propose, score, TRIALS)
    return 100 * (truth(history.candidates[start.id]) - truth(history.leader()))


def table_regret(builtin: bool, seed: int) -> float:
    """The regret of `auto` on the table of real trials."""
    regrets = search("table", "auto", seed, confirm=False, trials=TABLE_TRIALS, lock_options={"builtin": builtin})
    return regrets[TABLE_TRIALS]


def compare_for_auto() -> None:
    locked = [table_regret(True, seed) for seed in range(TABLE_SEEDS)]
    free = [table_regret(False, seed) for seed in range(TABLE_SEEDS)]
    print_header("With locks", "Without", "Difference, seed by seed")
    print_row(cell(locked), cell(free), cell([one - other for one, other in zip(locked, free, strict=True)]))


def compare_for_the_walk() -> None:
    variants = [None]
    for name, values in TRIED.items():
        variants += [{name: value} for value in values]
    print_header("Locks", "Regret, ten fields", "Gain, whole language")
    with ProcessPoolExecutor() as pool:
        for locks in variants:
            regrets = pool.map(partial(regret, locks), range(150), chunksize=25)
            gains = pool.map(partial(gain, locks), range(60), chunksize=5)
            print_row(locks, cell(list(regrets)), cell(list(gains)))


if __name__ == "__main__":
    if sys.argv[1:] == ["auto"]:
        compare_for_auto()
    else:
        compare_for_the_walk()
