"""Replays every strategy on searches of a language model whose true scores are known, from identical starts.

    python -m benchmarks.search [METHOD ...] [--seeds 50] [--trials 200] [--confirm]    # the held-out problems

A figure is the regret: how far the true score of a method's pick is above the best, in % of the way to the median.
"""

import argparse
import json
import math
import random
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache, partial
from statistics import fmean, stdev

import optuna

from benchmarks.problems import FAMILIES, Problem, problem_named
from benchmarks.replay import replay
from nightloop.config.loop_yaml import Config
from nightloop.search.proposal import Situation, proposal_of
from nightloop.search.proposers.registry import PROPOSERS
from nightloop.search.verdicts.reruns import rerun
from nightloop.search.walk.moves import Moves

SEEDS = 50
TRIALS = 200
MARKS = (25, 50, 100, 200)
"""After so many trials the regret is noted."""
INSTANCES = 10
"""A family's landscapes 0 to 9 are for tuning, and 10 to 19 are held out, as the table is."""
METHODS = ("random", "TPE", "MCMC, no locks", "MCMC", "auto")
STRATEGIES = {"MCMC, no locks": "mcmc", "MCMC": "mcmc", "auto": "auto"}
"""The methods that are nightloop's own. The others are baselines."""
KNOWN_POINTS_ALLOWED = 3
"""A known point costs a baseline no trial either. After so many in a row, it gets a random point."""
MOST_DRAWS = 1000


class RandomBaseline:
    """Random search over the settings and the recipe at once."""

    def __init__(self, problem: Problem, seed: int):
        self.problem = problem
        self.rng = random.Random(seed)

    def ask(self, history) -> dict:
        return self.problem.draw(self.rng)


class TpeBaseline:
    """Optuna's defaults, over the settings and the recipe at once. Numbers are ordered, and failures are infinite."""

    def __init__(self, problem: Problem, seed: int):
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.problem = problem
        self.space = {name: self._indices(values) for name, values in problem.dimensions.items()}
        self.study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
        start = start_point(problem, seed)
        self.study.enqueue_trial({name: values.index(start[name]) for name, values in problem.dimensions.items()})
        self.last_trial = None

    def ask(self, history) -> dict:
        """Tell the study the score of its last point, and ask it for the next."""
        if self.last_trial:
            scores = history.scores(self.problem.design(self._point(self.last_trial)).id)
            self.study.tell(self.last_trial, scores[0] if scores else math.inf)
        self.last_trial = self.study.ask(self.space)
        return self._point(self.last_trial)

    def _point(self, trial) -> dict:
        return {name: self.problem.dimensions[name][index] for name, index in trial.params.items()}

    @staticmethod
    def _indices(values: list):
        if len(values) > 2:
            return optuna.distributions.IntDistribution(0, len(values) - 1)
        return optuna.distributions.CategoricalDistribution([0, 1])


BASELINES = {"random": RandomBaseline, "TPE": TpeBaseline}


def proposer_for(method: str, problem: Problem, seed: int):
    if method in STRATEGIES:
        return PROPOSERS[STRATEGIES[method]]
    baseline = BASELINES[method](problem, seed)
    fallback = RandomBaseline(problem, seed + 1)

    def propose(situation: Situation):
        for attempt in range(MOST_DRAWS):
            sampler = baseline if attempt < KNOWN_POINTS_ALLOWED else fallback
            design = problem.design(sampler.ask(situation.history))
            if design.id not in situation.history.candidates:
                return proposal_of(situation, design, "peer", "peer")
        return None

    return propose


def start_point(problem: Problem, seed: int) -> dict:
    """A random point at which training does not fail. Every method starts from it."""
    rng = random.Random(f"start{seed}")
    while True:
        point = problem.draw(rng)
        if math.isfinite(problem.truth_at(point)):
            return point


def locks_for(method: str, problem: Problem) -> dict:
    """The `search.locks` that keep the walk inside the problem. Only the exact walk edits the recipe too."""
    domains = {"*": "fixed"} | problem.fixed | problem.domains
    if STRATEGIES.get(method) == "mcmc":
        domains |= problem.recipes
    locks = {"domains": domains, "builtin": method != "MCMC, no locks"}
    if method == "MCMC":
        locks["groups"] = {"recipe": list(problem.recipes)}
    return locks


@lru_cache(1)  # its caches hold every setting of a problem
def moves_for(locks: str, name: str) -> Moves:
    config = Config(task={"kind": "lm"}, search={"locks": json.loads(locks)})
    problem = problem_named(name)
    corner = problem.design({name: values[0] for name, values in problem.dimensions.items()})
    return Moves(config.search.locks, [corner], config.task.context, cached_settings=8192)


def histories(name: str, method: str, seed: int, *, confirm: bool, trials: int, referee=None, lock_options=None):
    """The history after each result of one search. With `confirm`, it spends trials on verdicts.

    `referee(candidate, score)` may put another score in a trial's place.
    """
    problem = problem_named(name)
    locks = locks_for(method, problem) | (lock_options or {})
    config = Config(task={"kind": "lm"}, space=problem.recipes, search={"seed": seed, "locks": locks})
    start = problem.design(start_point(problem, seed))
    moves = moves_for(json.dumps(locks), name if name == "table" else "ridges-0")  # all landscapes have one space
    proposer = proposer_for(method, problem, seed)

    def propose(situation: Situation):
        if not situation.history.trials:
            return proposal_of(situation, start, "start", "start")
        if confirm:
            return rerun(situation) or proposer(situation) or rerun(situation, idle=True)
        return proposer(situation)

    def score(candidate, trial):
        result = problem.truth(candidate)
        if math.isfinite(result):
            result += problem.luck(random.Random(f"{seed} {candidate.id} {trial.seed}"), result)
        return referee(candidate, result) if referee else result

    return replay(config, [("start", start)], moves, propose, score, trials)


def search(
    name: str, method: str, seed: int, confirm: bool, trials: int = TRIALS, lock_options=None
) -> dict[int, float]:
    """The regret at each mark: of the candidate that looks best or, with `confirm`, of the champion."""
    regrets = {}
    for history in histories(name, method, seed, confirm=confirm, trials=trials, lock_options=lock_options):
        pick = history.champion() if confirm else history.leader()
        regret = problem_named(name).regret(pick)
        regrets |= {mark: regret for mark in MARKS if mark >= history.finished}  # it stands if the search ends early
    return regrets


def instance(family: str, seed: int, held_out: bool) -> str:
    """The name of the problem that this seed is run on."""
    if family == "table":
        return family
    first = INSTANCES if held_out else 0
    return f"{family}-{first + seed % INSTANCES}"


def final_regret(family: str, method: str, seed: int, *, confirm: bool, trials: int) -> float:
    """The regret at the end of one search of a held-out problem."""
    return search(instance(family, seed, held_out=True), method, seed, confirm, trials)[trials]


def cell(figures) -> str:
    """The mean, with its standard error."""
    return f"{fmean(figures):.1f} ± {stdev(figures) / len(figures) ** 0.5:.1f}"


def print_header(*titles) -> None:
    """The first two lines of a Markdown table."""
    print_row(*titles)
    print("|---" * len(titles) + "|")


def print_row(*cells) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("methods", nargs="*", default=METHODS)
    parser.add_argument("--seeds", type=int, default=SEEDS)
    parser.add_argument("--trials", type=int, choices=MARKS, default=TRIALS)
    parser.add_argument("--confirm", action="store_true", help="spend trials on verdicts, and pick the champion")
    options = parser.parse_args()

    print_header(f"{options.trials} trials", *options.methods)
    with ProcessPoolExecutor() as pool:
        for family in ("table", *FAMILIES):
            regret_of = partial(final_regret, family, confirm=options.confirm, trials=options.trials)
            columns = [list(pool.map(partial(regret_of, method), range(options.seeds))) for method in options.methods]
            print_row(family, *map(cell, columns))


if __name__ == "__main__":
    main()
