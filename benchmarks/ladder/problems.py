"""Problems whose trials have a budget: our table of real trials, and LCBench's learning curves."""

import csv
import json
import math
import random
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import fmean, variance

from benchmarks.ladder.grid import GRID, SECONDS, TABLE
from benchmarks.tuning.problems import LCBENCH_EPOCHS, LCBENCH_SPACE, Problem, lcbench_surrogate
from nightloop.config.space_reader import read_command_space

DEVELOPMENT_TASKS = (*range(9), 10, 28)
"""The codes of the LCBench tasks on which the policy's constants were chosen."""
HELD_OUT_TASKS = tuple(code for code in range(34) if code not in DEVELOPMENT_TASKS)
SHORTEST_EPOCHS = 3
GENERATIONS = 12
GENERATION_SIZE = 300


@dataclass(frozen=True, kw_only=True)
class Curves:
    """A problem at every budget. Only its final one has a best loss, by which regret is measured."""

    at: Callable[[float], Problem]
    short: float
    final: float

    def trial(self, params: dict, budget: float, *seeds: int) -> float:
        return self.at(budget).trial(params, float(budget), *seeds)

    def regret(self, params: dict) -> float:
        return self.at(self.final).regret(params)


def curves_for(name: str, data: Path, seed: int) -> Curves:
    """The problem of this name. The seeds of LCBench take its tasks in turn."""
    if name == "table":
        return _table()
    tasks = {"lcbench": HELD_OUT_TASKS, "lcbench-development": DEVELOPMENT_TASKS}[name]
    return _lcbench(data / "lcbench.onnx", tasks[seed % len(tasks)])


def table_scores() -> dict[float, dict[tuple, list[float]]]:
    """By budget and by point, the score on each seed."""
    scores = defaultdict(lambda: defaultdict(list))
    with TABLE.open(newline="") as file:
        for row in csv.DictReader(file):
            point = tuple(row[name] if name == "family" else json.loads(row[name]) for name in GRID)
            scores[float(row["seconds"])][point].append(float(row["score"]))
    return scores


def noise_in(scores: dict[tuple, list[float]]) -> float:
    """The standard deviation of one trial, pooled over the points that were repeated."""
    return math.sqrt(fmean(variance(seeds) for seeds in scores.values() if len(seeds) > 1))


@cache
def _table() -> Curves:
    """A point's true loss is its mean in the table. A trial adds Gaussian noise, as large as that budget's."""

    def problem(scores):
        losses = {point: fmean(seeds) for point, seeds in scores.items()}
        noise = noise_in(scores)
        return Problem(
            written_space=GRID,
            truth=lambda params: losses[tuple(params[name] for name in GRID)],
            best=min(losses.values()),
            noise=lambda params: noise,
        )

    problems = {seconds: problem(scores) for seconds, scores in table_scores().items()}
    return Curves(at=problems.__getitem__, short=SECONDS[0], final=SECONDS[-1])


@cache
def _lcbench(path: Path, code: int) -> Curves:
    errors = lcbench_surrogate(path)
    best = _lowest(lambda points: errors(code, LCBENCH_EPOCHS, points))

    @cache
    def problem(epochs):
        return Problem(
            written_space=LCBENCH_SPACE, truth=lambda params: float(errors(code, epochs, [params])[0]), best=best
        )

    return Curves(at=problem, short=SHORTEST_EPOCHS, final=LCBENCH_EPOCHS)


def _lowest(errors_at) -> float:
    """The lowest error that an evolution of a few thousand points finds."""
    space = read_command_space(LCBENCH_SPACE)
    rng = random.Random("lowest")

    def point(shares):
        return {name: space[name].at(share) for name, share in zip(space, shares, strict=True)}

    def mutant(shares, reach):
        return [min(max(rng.gauss(share, reach), 0), 0.9999) for share in shares]

    population = [[rng.random() for _ in space] for _ in range(GENERATION_SIZE)]
    for generation in range(GENERATIONS):
        ranked = sorted(zip(errors_at(list(map(point, population))), population, strict=True))
        parents = [shares for _, shares in ranked[:10]]
        population = parents + [mutant(rng.choice(parents), 0.4 * 0.75**generation) for _ in range(GENERATION_SIZE)]
    return float(ranked[0][0])
