"""How often a promotion is luck, and how often a real gain is missed, in simulated searches of 200 trials.

    python -m benchmarks.verdicts [SEARCHES]    # 300, and a fifth of that for "2 sd" and "Behind"

Scores are in standard deviations of one trial. The searches have 1, 2 or 4 workers.
"""

import math
import random
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from statistics import fmean

from benchmarks.replay import replay
from benchmarks.search import print_header, print_row
from nightloop.config.loop_yaml import Config
from nightloop.config.objective import Objective
from nightloop.runs.ledger.records import Candidate
from nightloop.runs.views.leaderboard import Standing, row_of
from nightloop.search.proposal import Proposal
from nightloop.search.verdicts.reruns import rerun

TRIALS = 200
NOISES = {
    "Gaussian": "independent",
    "Heavy-tailed": "Student's t on 3 degrees",
    "Drifting": "plus a random walk of 0.15 a trial",
    "Unequal": "differs tenfold between candidates",
    "A few wild": "tenfold for one candidate in ten",
    "Command": "independent, under the rules for a command",
    "Command, shared": "plus five times as much that a seed adds to every candidate",
}
COLUMNS = {
    "False promotion": "{false:.1%}",
    "Keep-if-better": "{keep_if_better:.0%}",
    "2 sd": "{two:.0%}",
    "3 sd": "{three:.0%}",
    "Behind, sd": "{behind:.1f}",
    "Reruns: mean, most": "{mean_reruns:.0%}, {most_reruns:.0%}",
    "Bias, sd": "{bias:+.2f}",
    "Covered": "{covered:.0%}",
}
UNEQUAL_RMS = math.sqrt(99 / math.log(100))
"""The root mean square of 10^u, for u uniform from 0 to 1."""
DRIFT = 0.15
SHARED_NOISE = 5
LAST_ARRIVAL = 150
"""The better challenger arrives by this trial."""


@dataclass(frozen=True, kw_only=True)
class Result:
    """How one simulated search ended."""

    promotions: int
    keep_if_better: bool
    """Whether the first candidate's score was ever beaten."""
    behind: float
    """The champion's true distance from the best candidate."""
    reruns: int
    error: float | None = None
    """Of the champion's figure, if it was measured."""
    covered: bool | None = None
    """Whether that figure's interval holds the truth."""


class Luck:
    """The noise of one search's trials, under one of the NOISES."""

    def __init__(self, noise: str, seed: int, trials: int):
        self.noise = noise
        self.seed = seed
        self.rng = random.Random(repr((noise, seed)))
        self.drift = list(accumulate(self.rng.gauss(0, DRIFT) for _ in range(trials + 1)))
        self.deviations = defaultdict(self._new_deviation)

    def of(self, source: str, trial) -> float:
        """What is added to a trial's true score. Trials with the same `source` are equally noisy."""
        luck = self.rng.gauss(0, self.deviations[source])
        if self.noise == "Heavy-tailed":
            return luck / math.sqrt(self.rng.gammavariate(1.5, 2))
        if self.noise == "Command, shared":
            return luck + random.Random(repr((self.seed, trial.seed))).gauss(0, SHARED_NOISE)
        if self.noise == "Drifting":
            return luck + self.drift[trial.id]
        return luck

    def _new_deviation(self) -> float:
        if self.noise == "Unequal":
            return 10 ** self.rng.random() / UNEQUAL_RMS
        if self.noise == "A few wild" and self.rng.random() < 0.1:
            return 10.0
        return 1.0


class World:
    """A stream of candidates with known true scores, and the noise of their trials.

    `scenario` is "equal", "improving", or by how much one candidate among equals is better.
    """

    def __init__(self, noise: str, scenario: str | float, seed: int):
        self.scenario = scenario
        self.rng = random.Random(repr((noise, scenario, seed)))
        self.luck = Luck(noise, self.rng.getrandbits(32), TRIALS)
        self.arrival = self.rng.randint(2, LAST_ARRIVAL)
        self.truths = {}

    def propose(self, situation) -> Proposal:
        return rerun(situation) or self._newcomer(situation.history)

    def score(self, candidate, trial) -> float:
        return self.truths[candidate.id] + self.luck.of(candidate.id, trial)

    def _newcomer(self, history) -> Proposal:
        name = str(len(self.truths))
        self.truths[name] = self._next_truth(history)
        candidate = Candidate(
            id=name,
            name=name,
            setting_id=name,
            setting={},
            params={},
            parameters=0,
            proposer="new",
            parent=None,
            edit="",
        )
        return Proposal(candidate, "new")

    def _next_truth(self, history) -> float:
        best = min(self.truths.values(), default=0.0)
        if self.scenario == "equal":
            return 0.0
        if self.scenario == "improving":
            if self.rng.random() < 0.1:
                return best - self.rng.uniform(0.5, 3)
            return best + self.rng.uniform(0, 3)
        has_arrived = best < 0
        is_due = len(history.trials) + 1 >= self.arrival and history.champion_verdict is not None
        if is_due and not has_arrived:
            return -self.scenario
        return 0.0


def simulate(noise: str, scenario: str | float, seed: int) -> Result:
    """One search in a `World`, under the real rerun policy and rulings."""
    world = World(noise, scenario, seed)
    config = Config(task={"kind": "lm"}, search={"seed": seed})
    objective = Objective(self_reported=noise.startswith("Command"))
    workers = (1, 2, 4)[seed % 3]
    *_, history = replay(config, [], None, world.propose, world.score, TRIALS, workers, objective)

    champion = row_of(history, history.champion())
    truth = world.truths[champion.candidate]
    first_scores = [history.scores(name)[0] for name in world.truths]
    result = Result(
        promotions=history.promotions,
        keep_if_better=min(first_scores) < first_scores[0],
        behind=truth - min(world.truths.values()),
        reruns=history.reruns,
    )
    if champion.standing is not Standing.CHAMPION or noise == "Drifting":  # under drift there is no fixed truth
        return result
    low, high = champion.interval
    return replace(result, error=champion.score - truth, covered=low <= truth <= high)


def summary(noise: str, searches: int, each=map) -> dict[str, float]:
    """The figures of one row, by their names in COLUMNS. A figure that nothing measured is NaN."""

    def simulated(scenario, count):
        return list(each(partial(simulate, noise, scenario), range(count)))

    equal = simulated("equal", searches)
    two = simulated(2.0, searches // 5)
    three = simulated(3.0, searches)
    improving = simulated("improving", searches // 5)
    everything = equal + two + three + improving
    measured = [result for result in everything if result.error is not None]
    return {
        "false": fmean(result.promotions > 0 for result in equal),
        "keep_if_better": fmean(result.keep_if_better for result in equal),
        "three": fmean(result.behind == 0 for result in three),
        "two": fmean(result.behind == 0 for result in two),
        "behind": fmean(result.behind for result in improving),
        "most_reruns": max(result.reruns for result in everything) / TRIALS,
        "mean_reruns": fmean(result.reruns for result in everything) / TRIALS,
        "bias": fmean([result.error for result in measured] or [math.nan]),
        "covered": fmean([result.covered for result in measured] or [math.nan]),
    }


def main() -> None:
    searches = int(sys.argv[1]) if sys.argv[1:] else 300
    print_header("Noise", *COLUMNS)
    with ProcessPoolExecutor() as pool:
        for noise in NOISES:
            figures = summary(noise, searches, partial(pool.map, chunksize=25))
            cells = [template.format(**figures) for template in COLUMNS.values()]
            print_row(noise, *("-" if "nan" in text else text for text in cells))


if __name__ == "__main__":
    main()
