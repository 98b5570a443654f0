"""The methods that are compared. Each gets the compute of so many final trials, and returns the point that it picks."""

import random
from functools import lru_cache

import optuna

from benchmarks.ladder.clocked import clocked_search
from benchmarks.ladder.problems import Curves
from benchmarks.tuning.ours import CODE, TASK
from benchmarks.tuning.peers import distribution_of, from_optuna, to_optuna
from nightloop.config.budget import Budget
from nightloop.config.loop_yaml import Config
from nightloop.runs.ledger.history import History
from nightloop.search.design import Design
from nightloop.search.ladder.plan import RUNG_FACTOR, full_ladder
from nightloop.search.walk.moves import Moves

TOP_FEW = 3
DRAWS_PER_TRIAL = 20
"""So many random points are drawn for each short trial, as a finite space repeats itself."""


@lru_cache(4)
def our_search(curves: Curves, finals: int, seed: int, **budget: float) -> History:
    """Nightloop's search, as a user's script would meet it. Reruns are compute like any other trial."""
    problem = curves.at(curves.final)
    task = TASK | {"run": "train {seed} {budget}"}
    config = Config(task=task, space=problem.written_space, budget=budget, search={"seed": seed})
    start = Design(CODE, problem.start(seed))
    moves = Moves(config.search.locks, [start], context=0, space=config.space)

    def score(candidate, trial):
        return curves.trial(candidate.params, trial.budget, seed, trial.seed)

    return clocked_search(config, [("start", start)], moves, score, seconds=finals * curves.final)


def ladder(curves: Curves, finals: int, seed: int) -> dict:
    return our_search(curves, finals, seed, trial=curves.short, final=curves.final).champion().params


def flat_final(curves: Curves, finals: int, seed: int) -> dict:
    return our_search(curves, finals, seed, trial=curves.final).champion().params


def flat_short(curves: Curves, finals: int, seed: int) -> dict:
    return our_search(curves, finals, seed, trial=curves.short).champion().params


def random_then_top(curves: Curves, finals: int, seed: int) -> dict:
    """Short trials of random points, or of all if there are no more, and then the top few at the final budget."""
    problem = curves.at(curves.final)
    rng = random.Random(seed)
    count = _short_trials(curves, finals)
    drawn = [problem.start(seed), *(problem.draw(rng) for _ in range(DRAWS_PER_TRIAL * count))]
    points = list({repr(point): point for point in drawn}.values())[:count]
    return _best_of_the_top(curves, finals, seed, points, spent=len(points))


def auto_then_top(curves: Curves, finals: int, seed: int) -> dict:
    """The same, with the short trials that begin nightloop's search at the shortest budget."""
    history = our_search(curves, finals, seed, trial=curves.short)
    trials = list(history.trials.values())[: _short_trials(curves, finals)]
    points = {trial.candidate: dict(history.candidates[trial.candidate].params) for trial in trials}
    return _best_of_the_top(curves, finals, seed, list(points.values()), spent=len(trials))


def _short_trials(curves: Curves, finals: int) -> int:
    return int((finals - TOP_FEW) * curves.final / curves.short)


def _best_of_the_top(curves: Curves, finals: int, seed: int, points: list[dict], spent: int) -> dict:
    """As many of the best short trials as the rest of the compute affords run at the final budget."""
    ranked = sorted(points, key=lambda point: curves.trial(point, curves.short, seed, seed))
    afforded = int(finals - spent * curves.short / curves.final)
    return min(ranked[:afforded], key=lambda point: curves.trial(point, curves.final, seed, seed))


def hyperband(curves: Curves, finals: int, seed: int) -> dict:
    """Optuna's TPE and Hyperband on our rungs. A trial that goes on pays only for the difference to the next rung."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    problem = curves.at(curves.final)
    rungs = full_ladder(Budget(trial=curves.short, final=curves.final))
    steps = [RUNG_FACTOR**number for number in range(len(rungs))]
    pruner = optuna.pruners.HyperbandPruner(min_resource=1, max_resource=steps[-1], reduction_factor=RUNG_FACTOR)
    study = optuna.create_study(study_name=str(seed), sampler=optuna.samplers.TPESampler(seed=seed), pruner=pruner)
    study.enqueue_trial(to_optuna(problem, problem.start(seed)))
    distributions = {name: distribution_of(dimension) for name, dimension in problem.space.items()}

    left = finals * curves.final
    while left >= curves.final:
        trial = study.ask(distributions)
        for step, rung in zip(steps, rungs, strict=True):
            loss = curves.trial(from_optuna(problem, trial.params), rung, seed, trial.number)
            trial.report(loss, step)
            if rung == curves.final:
                study.tell(trial, loss)
            elif trial.should_prune():
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                break
        left -= rung
    return from_optuna(problem, study.best_params)


PEERS = {
    "flat, final": flat_final,
    "flat, shortest": flat_short,
    "Hyperband": hyperband,
    "random, then top": random_then_top,
    "auto, then top": auto_then_top,
}
