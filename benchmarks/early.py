"""Whether `auto` would gain by stopping, a third of the way in, the trials whose training loss lags.

    python -m benchmarks.early    # two minutes on two cores

It replays the table of real trials. A stopped trial costs a third, and counts as the worst score so far.
"""

import random
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial

from benchmarks.problems import problem, table
from benchmarks.search import SEEDS, cell, histories

COSTS = (15, 25, 50)
"""In whole trials."""
UNJUDGED = 5
early_losses = cache(partial(table, "early_loss"))


def regrets(kept: float, seed: int) -> list[float]:
    """A trial goes on if its early loss is among the best `kept` share of those so far."""
    early, rng, losses, scores, stopped = early_losses(), random.Random(seed), [], [], []

    def referee(candidate, score):
        losses.append(loss := (truth := early.truth(candidate)) + early.luck(rng, truth))
        if len(losses) > UNJUDGED and sum(other < loss for other in losses) >= kept * len(losses):
            stopped.append(candidate)
            return max(scores)
        scores.append(score)
        return score

    found = {}
    for history in histories("table", "auto", seed, False, 3 * COSTS[-1], referee):
        if (spent := len(scores) + len(stopped) / 3) > COSTS[-1]:
            break
        found |= {cost: problem("table").regret(history.leader()) for cost in COSTS if cost >= spent}
    return list(found.values())


def main() -> None:
    print(f"| Trials that go on | {' | '.join(map(str, COSTS))} |\n" + "|---" * (1 + len(COSTS)) + "|")
    with ProcessPoolExecutor() as pool:
        for kept in (1, 0.75, 0.5):
            columns = zip(*pool.map(partial(regrets, kept), range(SEEDS)), strict=True)
            print(f"| {kept:.0%} | {' | '.join(map(cell, columns))} |", flush=True)


if __name__ == "__main__":
    main()
