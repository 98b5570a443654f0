"""Replay the ladder beside other ways to spend the same compute. docs/ladder.md has the method and the results.

python -m benchmarks.ladder DATA [--problems table lcbench] [--seeds 50] [--finals 10 20]
"""

import argparse
import csv
import math
from pathlib import Path
from statistics import fmean, median, stdev

from scipy.stats import spearmanr

from benchmarks.ladder.grid import SECONDS
from benchmarks.ladder.methods import PEERS, ladder
from benchmarks.ladder.problems import curves_for, noise_in, table_scores

RESULTS = Path(__file__).with_name("peers.csv")
"""The other methods' regrets so far. They take most of the time, so they are kept."""
SAVING = 4
"""The flat search at the final budget also runs with so many times the compute."""


def peer_regret(method: str, problem: str, data: Path, finals: int, seed: int) -> float:
    """The regret in RESULTS for this search, which is run if it has none."""
    wanted = [method, problem, str(finals), str(seed)]
    with RESULTS.open(newline="") as file:
        for *key, regret in csv.reader(file):
            if key == wanted:
                return float(regret)
    curves = curves_for(problem, data, seed)
    regret = round(curves.regret(PEERS[method](curves, finals, seed)), 3)
    with RESULTS.open("a", newline="") as file:
        csv.writer(file, lineterminator="\n").writerow([*wanted, regret])
    return regret


def with_error(values: list[float], sign: str = "") -> str:
    return f"{fmean(values):{sign}.1f} ± {stdev(values) / math.sqrt(len(values)):.1f}"


def compare(problem: str, data: Path, finals: int, seeds: int) -> None:
    """Print each method's regret, and the ladder's less that, seed by seed."""
    rivals = [(method, finals) for method in PEERS] + [("flat, final", SAVING * finals)]
    ours = []
    theirs = {rival: [] for rival in rivals}
    for seed in range(seeds):
        curves = curves_for(problem, data, seed)
        ours.append(curves.regret(ladder(curves, finals, seed)))
        for method, compute in rivals:
            theirs[method, compute].append(peer_regret(method, problem, data, compute, seed))

    print(f"\n| {problem}, {seeds} seeds | Final trials | Regret | The ladder less that |\n|---|--:|--:|--:|")
    print(f"| ladder | {finals} | {with_error(ours)} | |")
    for (method, compute), regrets in theirs.items():
        differences = [own - other for own, other in zip(ours, regrets, strict=True)]
        print(f"| {method} | {compute} | {with_error(regrets)} | {with_error(differences, '+')} |", flush=True)


def describe_table() -> None:
    """Print each rung's noise, and how well it ranks the points."""
    scores = table_scores()
    points = list(scores[SECONDS[-1]])
    means = {seconds: [fmean(scores[seconds][point]) for point in points] for seconds in SECONDS}
    for seconds, losses in means.items():
        agreement = spearmanr(losses, means[SECONDS[-1]]).statistic
        best = f"best {min(losses):.3f} at {points[losses.index(min(losses))]}, median {median(losses):.3f}"
        print(f"{seconds:g} s: {best}, noise {noise_in(scores[seconds]):.3f}, rank correlation {agreement:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with lcbench.onnx")
    parser.add_argument("--problems", nargs="+", default=["table", "lcbench"], help="also: lcbench-development")
    parser.add_argument("--seeds", type=int, default=50)
    parser.add_argument("--finals", type=int, nargs="+", default=[10, 20], help="the compute, in final trials")
    arguments = parser.parse_args()
    for problem in arguments.problems:
        if problem == "table":
            describe_table()
        for finals in arguments.finals:
            compare(problem, arguments.data, finals, arguments.seeds)


if __name__ == "__main__":
    main()
