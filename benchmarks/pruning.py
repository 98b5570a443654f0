"""`search.prune` against no pruning and against Optuna's pruners, on the learning curves of LCBench.

    python -m benchmarks.pruning DATA            # four minutes on one core
    python -m benchmarks.pruning DATA --development

DATA is the folder with lcbench.onnx, which docs/pruning.md tells how to get. A search's result is the validation error
of its best trial that ran to the end, within a budget of epochs.
"""

import argparse
import math
import random
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from statistics import fmean, median, stdev

import numpy as np
import onnxruntime
import optuna

from benchmarks.replay import replay
from benchmarks.tuning.ours import CODE, TASK
from benchmarks.tuning.problems import LCBENCH_EPOCHS, LCBENCH_SPACE
from nightloop.config.loop_yaml import Config
from nightloop.config.space_reader import read_command_space
from nightloop.runs.ledger.records import Point, State
from nightloop.search import strategy
from nightloop.search.design import Design
from nightloop.search.proposal import proposal_of
from nightloop.search.pruning import pruning_for
from nightloop.search.walk.moves import Moves

DEVELOPMENT = range(0, 34, 3)
"""The tasks on which the rule's constants were chosen."""
HELD_OUT = [task for task in range(34) if task not in DEVELOPMENT]
FULL_BUDGET = 40 * LCBENCH_EPOCHS
HALF_BUDGET = FULL_BUDGET // 2
REFERENCE_POINTS = 2000
SPACE = read_command_space(LCBENCH_SPACE)
PRUNERS = {
    "MedianPruner": optuna.pruners.MedianPruner,
    "PercentilePruner(25)": partial(optuna.pruners.PercentilePruner, 25),
    "SuccessiveHalvingPruner": optuna.pruners.SuccessiveHalvingPruner,
    "HyperbandPruner": partial(optuna.pruners.HyperbandPruner, max_resource=LCBENCH_EPOCHS),
}


@cache
def _surrogate(data: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(data / "lcbench.onnx", options)


class Curves:
    """The validation errors of one task."""

    def __init__(self, data: Path, task: int):
        self._session = _surrogate(data)
        self._task = task
        rng = random.Random("reference")
        final_errors = self._errors([(LCBENCH_EPOCHS, draw(rng)) for _ in range(REFERENCE_POINTS)])
        self._best = min(final_errors)
        self._median = median(final_errors)

    def of(self, params: dict) -> list[float]:
        return self._errors([(epoch, params) for epoch in range(1, LCBENCH_EPOCHS + 1)])

    def regret(self, error: float) -> float:
        """In % of the way from the best of many random points to their median. It is negative beyond that best."""
        return 100 * (error - self._best) / (self._median - self._best)

    def _errors(self, points: list[tuple[int, dict]]) -> list[float]:
        task_input, numbers_input = (entry.name for entry in self._session.get_inputs())
        numbers = np.array([[epoch, *(params[name] for name in SPACE)] for epoch, params in points], np.float32)
        tasks = np.full((len(points), 1), self._task, np.int32)
        return (100 - self._session.run(None, {task_input: tasks, numbers_input: numbers})[0][:, 1]).tolist()


def draw(rng: random.Random) -> dict:
    return {name: dimension.at(rng.random()) for name, dimension in SPACE.items()}


def our_search(curves: Curves, seed: int, *, sampler: str, prune: bool, epochs: int) -> float:
    """The regret of our search, with `auto` or on the random points that Optuna's pruners get too."""
    config = Config(task=TASK | {"deterministic": True}, space=LCBENCH_SPACE, search={"seed": seed})
    rng = random.Random(seed)
    start = Design(CODE, draw(rng))
    moves = Moves(config.search.locks, [start], context=0, space=config.space)
    seen: dict[int, list[Point]] = {}
    history = None

    def at_random(situation):
        if not situation.history.trials:
            return strategy.propose(situation)
        return proposal_of(situation, Design(CODE, draw(rng)), "random", situation.history.candidates[start.id])

    def run(candidate, trial):
        pruning = pruning_for(history, trial, lambda other: seen[other.id]) if prune and history else None
        curve = seen[trial.id] = []
        for epoch, error in enumerate(curves.of(candidate.params)):
            curve.append(Point(epoch, 0.0, error))
            estimate = pruning.estimate_if_hopeless(curve, len(curve)) if pruning else None
            if estimate is not None:
                return replace(trial, state=State.PRUNED, estimate=estimate, curve_source="output")
        return replace(trial, state=State.DONE, score=curve[-1].loss, curve_source="output")

    propose = strategy.propose if sampler == "auto" else at_random
    best = math.inf
    for history in replay(config, [("start", start)], moves, propose, run, math.inf, objective=config.objective):
        if sum(map(len, seen.values())) > epochs:
            break
        best = history.loss(history.leader().id)
    return curves.regret(best)


def optunas_search(curves: Curves, seed: int, *, sampler: str, pruner: str, epochs: int) -> float:
    """The regret of a study with one of Optuna's pruners, at its default settings."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    tpe = optuna.samplers.TPESampler(seed=seed)
    # Hyperband assigns its brackets by the study's name.
    study = optuna.create_study(study_name=str(seed), sampler=tpe, pruner=PRUNERS[pruner]())
    rng = random.Random(seed)
    study.enqueue_trial(draw(rng))
    spent = 0
    while True:
        trial = study.ask()
        params = _suggested(trial) if sampler == "TPE" else _drawn(trial, rng, seed)
        for epoch, error in enumerate(curves.of(params), 1):
            spent += 1
            if spent > epochs:
                return curves.regret(study.best_value)
            trial.report(error, epoch)
            if epoch < LCBENCH_EPOCHS and trial.should_prune():
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                break
        else:
            study.tell(trial, error)


def _drawn(trial: optuna.Trial, rng: random.Random, seed: int) -> dict:
    return draw(rng if trial.number else random.Random(seed))


def _suggested(trial: optuna.Trial) -> dict:
    params = {}
    for name, bounds in LCBENCH_SPACE.items():
        suggest = trial.suggest_int if isinstance(bounds["low"], int) else trial.suggest_float
        params[name] = suggest(name, **bounds)
    return params


def methods(ours: str, theirs: str) -> dict:
    """The searches of one table. The first is the one that the others are compared with."""
    found = {
        f"{ours}, search.prune": partial(our_search, sampler=ours, prune=True, epochs=HALF_BUDGET),
        f"{ours}, unpruned": partial(our_search, sampler=ours, prune=False, epochs=HALF_BUDGET),
        f"{ours}, unpruned, twice the epochs": partial(our_search, sampler=ours, prune=False, epochs=FULL_BUDGET),
    }
    for pruner in PRUNERS:
        found[f"{theirs}, {pruner}"] = partial(optunas_search, sampler=theirs, pruner=pruner, epochs=HALF_BUDGET)
    return found


def print_table(regrets: dict[str, list[float]]) -> None:
    """The mean regrets, and how far each is behind the first, with the standard error of the paired differences."""
    print("\n| Search | Regret | Behind `search.prune` |\n|---|--:|--:|")
    first = next(iter(regrets.values()))
    for name, values in regrets.items():
        gaps = [value - ours for value, ours in zip(values, first, strict=True)]
        behind = f"{fmean(gaps):+.1f} ± {stdev(gaps) / math.sqrt(len(gaps)):.1f}" if values is not first else ""
        print(f"| {name} | {fmean(values):.1f} | {behind} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--development", action="store_true")
    parser.add_argument("--seeds", type=int, default=2, help="for each task")
    arguments = parser.parse_args()
    tasks = DEVELOPMENT if arguments.development else HELD_OUT
    curves = {task: Curves(arguments.data, task) for task in tasks}
    runs = [(curves[task], 100 * task + seed) for task in tasks for seed in range(arguments.seeds)]
    for samplers in (("random", "random"), ("auto", "TPE")):
        print_table({name: [search(*run) for run in runs] for name, search in methods(*samplers).items()})


if __name__ == "__main__":
    main()
