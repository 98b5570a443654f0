"""A fault campaign against the real background loop, with Ray and MLflow. Linux only.

python -m benchmarks.faults [--faults 500] [--seed 0] [--task command|lm]

It runs in namespaces of its own, with no network, a private process table and a small disk that it can fill. The seed
fixes the order of the faults and the pauses between them. It ends with status 1 at the first broken promise.
"""

import argparse
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.faults.kinds import FAULTS
from benchmarks.faults.namespaces import ISOLATED
from benchmarks.faults.searches import SEARCHES
from benchmarks.faults.victim import Victim
from benchmarks.timing import print_table

INSIDE = "NIGHTLOOP_CAMPAIGN"
"""A variable that is set once the campaign is inside its namespaces."""
RECOVERY_CHANCE = 0.4
"""The chance that the search may get going again before the next fault. Otherwise that strikes as it recovers."""


def campaign(victim: Victim, faults: int, rng: random.Random) -> Counter[str]:
    """Strike with so many faults, and check every promise. Returns how often each kind struck."""
    struck = Counter[str]()
    deck: list[str] = []
    victim.require_progress()
    for number in range(1, faults + 1):
        if not deck:  # every kind strikes once before any strikes again
            deck = rng.sample(list(FAULTS), len(FAULTS))
        name = deck.pop()
        pause = rng.uniform(0, 1)
        severity = rng.random()
        may_recover = rng.random() < RECOVERY_CHANCE

        time.sleep(pause)
        print(f"{number:>4}  {name}, after {len(victim.finished)} trials", file=sys.stderr, flush=True)
        FAULTS[name](victim, severity)
        struck[name] += 1
        victim.require_nothing_lost()
        if may_recover:
            victim.require_progress()
    victim.require_progress()
    victim.require_a_clean_end()
    return struck


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--task", choices=list(SEARCHES), default="command")
    options = parser.parse_args()
    if INSIDE not in os.environ:
        os.execvpe(ISOLATED[0], [*ISOLATED, sys.executable, *sys.orig_argv[1:]], os.environ | {INSIDE: "1"})
    with tempfile.TemporaryDirectory() as folder, Victim(Path(folder), options.task) as victim:
        struck = campaign(victim, options.faults, random.Random(options.seed))
    print_table(
        f"{struck.total()} faults on a search of kind {options.task}.", ["Fault", "Times"], sorted(struck.items())
    )
    lost = sum(1 for trial in victim.finished.values() if trial.score is None)
    print(f"\nEvery promise held. {len(victim.finished)} trials finished; the machine lost {lost} of them three times.")
    by_budget = Counter(trial.budget for trial in victim.finished.values())
    print(*(f"{count} had {budget:g} s." for budget, count in sorted(by_budget.items())), end=" ")
    print(f"The agent sent {len(victim.endpoint.seen)} requests.")


if __name__ == "__main__":
    main()
