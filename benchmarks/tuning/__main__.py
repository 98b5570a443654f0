"""The champion that a user gets, beside the picks of Optuna's best samplers, on other people's problems.

    python -m benchmarks.tuning DATA [--workers 4] [--development]

DATA is a folder with the files that docs/tuning.md lists, and LCBench needs `pip install onnxruntime`. A figure is the
regret: how far the true loss of a pick is above the best, in % of the way to the median.
"""

import argparse
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean, variance

from threadpoolctl import threadpool_limits

from benchmarks.search import cell, print_header, print_row
from benchmarks.tuning.ours import search
from benchmarks.tuning.peers import MARKS, SAMPLERS, peer_result
from benchmarks.tuning.problems import DEVELOPMENT, HELD_OUT, problem_named


def measure(options, trials: int, name: str, seconds: dict[str, float]) -> dict[str, list[float]]:
    """Each method's regret on each seed. Their CPU times are added to `seconds`."""
    problem = problem_named(name, options.data)
    regrets = defaultdict(list)
    for seed in range(options.seeds):
        began = time.process_time()
        history = search(problem, seed=seed, trials=trials, workers=options.workers)
        seconds["nightloop"] += time.process_time() - began
        regrets["nightloop"].append(problem.regret(history.champion().params))
        for sampler in SAMPLERS:
            result = peer_result(sampler, name, options.data, seed=seed, trials=trials, workers=options.workers)
            seconds[sampler] += float(result["cpu_seconds"])
            regrets[sampler].append(float(result["regret"]))
    return regrets


def mean_difference(by_problem: list[dict[str, list[float]]], sampler: str) -> str:
    """Our regret less the sampler's, over all problems, with the standard error that the seeds leave."""
    differences = [
        [ours - theirs for ours, theirs in zip(regrets["nightloop"], regrets[sampler], strict=True)]
        for regrets in by_problem
    ]
    error = sum(variance(sample) / len(sample) for sample in differences) ** 0.5 / len(differences)
    return f"{fmean(map(fmean, differences)):+.1f} ± {error:.1f}"


def report(options, trials: int) -> None:
    """Print the table of the searches with this limit."""
    methods = ["nightloop", *SAMPLERS]
    print_header(f"{trials} trials", *methods)
    seconds = defaultdict(float)
    by_problem = []
    for name in DEVELOPMENT if options.development else HELD_OUT:
        regrets = measure(options, trials, name, seconds)
        print_row(name, *(cell(regrets[method]) for method in methods))
        by_problem.append(regrets)
    print_row("nightloop, less the sampler", "", *(mean_difference(by_problem, sampler) for sampler in SAMPLERS))
    all_trials = len(by_problem) * options.seeds * trials
    print_row("CPU ms a trial", *(f"{1000 * seconds[method] / all_trials:.0f}" for method in methods))
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--trials", type=int, nargs="+", default=MARKS)
    parser.add_argument("--development", action="store_true", help="the problems that constants may be chosen on")
    options = parser.parse_args()
    with threadpool_limits(1):
        for trials in sorted(options.trials, reverse=True):  # a sampler's longest search gives its shorter ones
            report(options, trials)


if __name__ == "__main__":
    main()
