"""The CPU time of one proposal as a search grows, after random trials of a function of eight parameters.

python -m benchmarks.tuning.long
"""

import time
from pathlib import Path
from statistics import fmean

from benchmarks.search import print_header, print_row
from benchmarks.tuning.ours import search
from benchmarks.tuning.problems import problem_named
from nightloop.search.proposal import Situation, proposal_of
from nightloop.search.proposers.registry import PROPOSERS

LENGTHS = (100, 1000, 10_000)
TIMED = 100
"""So many proposals are timed, which is enough to include a fit of the hyperparameters."""


def proposal_seconds(length: int) -> list[float]:
    """The time of each of `auto`'s proposals, after so many random ones."""
    seconds = []

    def propose(situation: Situation):
        if not situation.history.trials:
            name, start = situation.starts[0]
            return proposal_of(situation, start, "start", name)
        if len(situation.history.trials) < length:
            return PROPOSERS["random"](situation)
        began = time.process_time()
        proposal = PROPOSERS["auto"](situation)
        seconds.append(time.process_time() - began)
        return proposal

    search(problem_named("levy8-noisy", Path()), seed=0, trials=length + TIMED, propose=propose)
    return seconds


if __name__ == "__main__":
    print_header("Trials so far", "Mean, ms", "Longest, ms")
    for length in LENGTHS:
        seconds = proposal_seconds(length)
        print_row(length, f"{1000 * fmean(seconds):.0f}", f"{1000 * max(seconds):.0f}")
