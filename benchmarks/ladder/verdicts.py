"""How often a ladder's verdicts are right, in searches whose short trials mislead as far as they can.

python -m benchmarks.ladder.verdicts [SEARCHES]
"""

import random
import sys
from statistics import fmean

from benchmarks.ladder.clocked import clocked_search
from benchmarks.tuning.ours import CODE, TASK
from nightloop.config.loop_yaml import Config
from nightloop.runs.ledger.history import History
from nightloop.search.design import Design
from nightloop.search.walk.moves import Moves

SHORT, FINAL = 15, 240
SHORT_SPREAD = 3.0
"""How far candidates differ at the shortest rung, in standard deviations of one trial."""
NIGHTS = {"16 final trials, two workers": (16, 2), "40 final trials, two workers": (40, 2)}
GAINS = (0, 3, 8)


def misleading_search(seed: int, *, finals: int, workers: int, gain: float) -> History:
    """At the final budget all candidates are equal, and `gain` ahead of the start. Below it, they differ at random.

    A seed brings a candidate the same luck at every rung, so a climber is likely to be lucky on the seed that it met.
    """
    budget = {"trial": SHORT, "final": FINAL}
    space = {"x": {"low": 0.0, "high": 1.0}}
    config = Config(task=TASK, space=space, budget=budget, search={"strategy": "random", "seed": seed})
    start = Design(CODE, {"x": 0.0})

    def score(candidate, trial):
        luck = random.Random(f"{seed} {candidate.id} {trial.seed}").gauss(0, 1)
        head_start = random.Random(f"{seed} {candidate.id}").gauss(0, SHORT_SPREAD) * (1 - trial.budget / FINAL)
        return luck - head_start - (0 if candidate.id == start.id else gain)

    moves = Moves(config.search.locks, [start], context=0, space=config.space)
    return clocked_search(config, [("start", start)], moves, score, seconds=finals * FINAL / workers, workers=workers)


def main(searches: str = "100") -> None:
    """Searches in which there is a gain are a fifth as many."""
    print("| Night | False promotion | 3 sd promoted | 8 sd promoted |\n|---|--:|--:|--:|")
    for name, (finals, workers) in NIGHTS.items():
        cells = []
        for gain in GAINS:
            seeds = range(int(searches) // 5 if gain else int(searches))
            histories = (misleading_search(seed, finals=finals, workers=workers, gain=gain) for seed in seeds)
            cells.append(f"{fmean(history.promotions > 0 for history in histories):.1%}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
