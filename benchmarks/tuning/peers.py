"""Optuna's samplers on a tuning problem. They rerun nothing, and their pick is the study's best trial.

They have their default settings and these favours: listed numbers are ordered for them, a failure counts as the worst
loss, and where there is no noise they never spend a trial on a known point.
"""

import csv
import random
import time
import warnings
from collections import deque
from pathlib import Path

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from benchmarks.tuning.problems import Problem, problem_named
from nightloop.config.space import Choices, is_number

SAMPLERS = {"GPSampler": optuna.samplers.GPSampler, "TPE": optuna.samplers.TPESampler}
MARKS = (25, 50, 100)
"""The lengths of the searches. A sampler does not know its limit, so its longest search holds the shorter ones."""
RESULTS = Path(__file__).with_name("peers.csv")
"""The samplers' results so far. GPSampler takes most of the benchmark's time, so they are kept."""
COLUMNS = ["sampler", "problem", "workers", "seed", "trials", "regret", "cpu_seconds"]


def peer_result(sampler: str, name: str, data: Path, *, seed: int, trials: int, workers: int) -> dict:
    """The row of RESULTS for this search, which is run if it has none."""
    wanted = [sampler, name, str(workers), str(seed), str(trials)]
    with RESULTS.open(newline="") as file:
        for row in csv.reader(file):
            if row[: len(wanted)] == wanted:
                return dict(zip(COLUMNS, row, strict=True))

    results = _search(sampler, problem_named(name, data), seed=seed, trials=trials, workers=workers)
    rows = [[sampler, name, workers, seed, *result] for result in results]
    with RESULTS.open("a", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)
    return dict(zip(COLUMNS, rows[-1], strict=True))


def _search(sampler: str, problem: Problem, *, seed: int, trials: int, workers: int):
    """At each mark: the number of trials, the regret of the pick, and the CPU time so far."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.filterwarnings("ignore", "Clip non-finite values")
    study = optuna.create_study(sampler=SAMPLERS[sampler](seed=seed))
    study.enqueue_trial(to_optuna(problem, problem.start(seed)))
    rng = random.Random(seed)
    began = time.process_time()
    asked = []
    running = deque()
    results = []
    while len(results) < trials:
        while len(running) < workers and len(asked) < trials:
            trial = _ask(study, problem, asked, rng)
            asked.append(from_optuna(problem, trial.params))
            running.append(trial)
        params = asked[len(results)]
        loss = problem.trial(params, seed, len(results))
        study.tell(running.popleft(), loss)
        results.append((loss, params))
        if len(results) in (*MARKS, trials):
            _, pick = min(results, key=lambda result: result[0])
            yield len(results), round(problem.regret(pick), 4), round(time.process_time() - began, 2)


def _ask(study: optuna.Study, problem: Problem, asked: list[dict], rng: random.Random) -> optuna.Trial:
    """The sampler's next trial. A known point without noise gives way to an untried one near it."""
    distributions = {name: distribution_of(dimension) for name, dimension in problem.space.items()}
    trial = study.ask(distributions)
    params = from_optuna(problem, trial.params)
    if problem.noise or params not in asked:
        return trial

    study.tell(trial, state=optuna.trial.TrialState.FAIL)  # the samplers ignore it
    while params in asked:
        name = rng.choice(list(params))
        params[name] = problem.space[name].at(rng.random())
    study.enqueue_trial(to_optuna(problem, params))
    return study.ask(distributions)


def distribution_of(dimension):
    if isinstance(dimension, Choices):
        if all(map(is_number, dimension.domain)):
            return IntDistribution(0, dimension.size - 1)
        return CategoricalDistribution(range(dimension.size))
    if dimension.whole:
        return IntDistribution(dimension.low, dimension.high, dimension.log)
    return FloatDistribution(dimension.low, dimension.high, dimension.log)


def to_optuna(problem: Problem, params: dict) -> dict:
    indices = {name: problem.space[name].index(params[name]) for name in _listed(problem)}
    return params | indices


def from_optuna(problem: Problem, numbers: dict) -> dict:
    values = {name: problem.space[name].point(numbers[name]) for name in _listed(problem)}
    return numbers | values


def _listed(problem: Problem) -> list[str]:
    return [name for name, dimension in problem.space.items() if isinstance(dimension, Choices)]
