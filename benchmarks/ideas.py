"""What a stream of submissions costs, and how the trials are shared with the tuner, in simulated searches.

    python -m benchmarks.ideas [SEARCHES]    # 200 for each row of the first table, and a tenth of that for the second

An agent sends its next idea as soon as the last has its verdict, or after a pause. Each is an edit to the champion's
code. Scores are in standard deviations of one trial.
"""

import math
import random
import sys
from collections import Counter
from dataclasses import dataclass, replace
from statistics import fmean

from benchmarks.replay import replay
from benchmarks.search import print_header, print_row
from benchmarks.verdicts import NOISES, Luck
from nightloop.config.loop_yaml import Config
from nightloop.runs.code.store import Code
from nightloop.runs.ledger.records import Role, Ruling, Submission
from nightloop.search import strategy
from nightloop.search.design import Design
from nightloop.search.proposal import candidate_of
from nightloop.search.verdicts.submissions import amendments, answer, waiting
from nightloop.search.walk.moves import Moves

TRIALS = 96
NIGHT_TRIALS = 169
TASK = {"kind": "command", "run": "train {seed}", "metric": "loss", "direction": "minimize"}
SPACE = {"lr": {"low": 1e-4, "high": 1e-1, "log": True}}
GOOD_SHARE = 1 / 6
HARMFUL_SHARE = 0.5
"""One idea in six is a gain. Of the others half do nothing, and half cost 1 to 5 standard deviations."""
CURVATURE = 12
"""What a rate costs that is ten times too high or too low."""


@dataclass(frozen=True, kw_only=True)
class Idea:
    """A piece of code, with its true loss at its best rate."""

    level: float
    best_rate: float
    gain: float = 0.0
    """Over the champion that it was made from."""


class Agent:
    """Sends ideas into a search, and knows their true scores.

    `pause` is how many trials fit into the time that it thinks. A share `shifting` of its ideas moves the best rate.
    """

    def __init__(self, noise, seed, *, gain=3.0, pause=0, shifting=0.0, first_rate_error=0.0):
        self.rng = random.Random(repr((noise, seed, gain)))
        self.luck = Luck(noise, seed, NIGHT_TRIALS)
        self.gain = gain
        self.pause = pause
        self.shifting = shifting
        self.start = Design(Code(id="start", snapshot=""), {"lr": 0.003})
        self.ideas = {"start": Idea(level=0.0, best_rate=0.003 * 10**first_rate_error)}
        self.turns_thought = 0

    def truth(self, candidate) -> float:
        idea = self.ideas[candidate.setting_id]
        return idea.level + CURVATURE * math.log10(candidate.params["lr"] / idea.best_rate) ** 2

    def score(self, candidate, trial) -> float:
        return self.truth(candidate) + self.luck.of(candidate.setting_id, trial)

    def propose(self, situation):
        """The search's next trial. If it has none, the workers wait for the agent's next idea."""
        history = situation.history
        situation = replace(situation, agent_is_active=True)
        for submission in list(amendments(history, situation.config.space)):
            history.submissions[submission.id - 1] = submission
        if waiting(history) or history.champion_verdict is None:
            return strategy.propose(situation)
        if self.turns_thought < self.pause and (proposal := strategy.propose(situation)):
            self.turns_thought += 1
            return proposal
        self.turns_thought = 0
        self._submit(situation)
        return strategy.propose(situation)

    def _submit(self, situation) -> None:
        history = situation.history
        champion = history.champion()
        name = f"idea{len(self.ideas)}"
        self.ideas[name] = self._next_idea(self.ideas[champion.setting_id])
        design = Design(Code(id=name, snapshot=""), champion.params)
        candidate = candidate_of(situation.config, design, name, Role.SUBMIT, champion)
        closed = [verdict for verdict in history.verdicts if verdict.ruling is not Ruling.OPEN]
        history.submissions.append(
            Submission(
                id=len(history.submissions) + 1,
                candidate=candidate,
                sent_as=candidate.id,
                trials_before=len(history.trials),
                verdicts_before=len(closed),
            )
        )

    def _next_idea(self, parent: Idea) -> Idea:
        gain = 0.0
        if self.rng.random() < GOOD_SHARE:
            gain = self.gain
        elif self.gain and self.rng.random() < HARMFUL_SHARE:
            gain = -self.rng.uniform(1, 5)
        best_rate = parent.best_rate
        if self.rng.random() < self.shifting:  # so far that its gain is hidden at the champion's rate
            direction = 1 if best_rate < 0.003 else -1
            best_rate *= 10 ** (direction * math.sqrt(self.gain / CURVATURE))
        return Idea(level=parent.level - gain, best_rate=best_rate, gain=gain)


def search(agent: Agent, seed: int, *, tuner: str, trials: int):
    """The history of a search with one worker."""
    config = Config(task=TASK, space=SPACE, search={"seed": seed, "strategy": tuner})
    moves = Moves(config.search.locks, [agent.start], context=0, space=config.space)
    starts = [("start", agent.start)]
    *_, history = replay(config, starts, moves, agent.propose, agent.score, trials, 1, config.task.objective)
    return history


def rulings(noise: str, gain: float, searches: int) -> Counter:
    """How many ideas were judged, how many of those were gains, and so on. A `gain` of 0 makes all ideas nil."""
    counts = Counter()
    for seed in range(searches):
        agent = Agent(noise, seed, gain=gain)
        history = search(agent, seed, tuner="none", trials=TRIALS)
        counts["searches that promoted"] += history.promotions > 0
        for submission in history.submissions:
            told = answer(history, submission)
            if told is None:
                continue
            kind = "gains" if agent.ideas[submission.candidate.setting_id].gain > 0 else "others"
            counts.update(["judged", kind, f"{kind} {told[0]}"])
    return counts


def cost_row(noise: str, searches: int) -> list[str]:
    three = rulings(noise, 3.0, searches)
    two = rulings(noise, 2.0, searches // 2)
    nil = rulings(noise, 0.0, searches)
    return [
        f"{three['judged'] / searches:.1f}",
        f"{three['gains better'] / three['gains']:.0%}",
        f"{two['gains better'] / two['gains']:.0%}",
        f"{nil['searches that promoted'] / searches:.1%}",
    ]


NIGHTS = {
    "The rate is right, and the agent is slow": {"pause": 12},
    "The rate is far off, and the queue is never empty": {"first_rate_error": 1.2},
    "Half of the ideas need another rate": {"pause": 2, "shifting": 0.5},
}


def sharing_row(night: str, searches: int) -> list[str]:
    tuned = []
    ideas = []
    gains = []
    for seed in range(searches):
        agent = Agent("Gaussian", seed, **NIGHTS[night])
        history = search(agent, seed, tuner="auto", trials=NIGHT_TRIALS)
        own = [candidate for candidate in history.candidates.values() if candidate.proposer != Role.SUBMIT]
        tuned.append(len(own) - 1)
        ideas.append(len(history.submissions))
        gains.append(agent.truth(history.candidates[agent.start.id]) - agent.truth(history.champion()))
    return [f"{fmean(tuned):.0f}", f"{fmean(ideas):.0f}", with_error(gains)]


def with_error(values: list[float]) -> str:
    mean = fmean(values)
    error = math.sqrt(fmean((value - mean) ** 2 for value in values) / (len(values) - 1))
    return f"{mean:.1f} ± {error:.1f}"


def main() -> None:
    searches = int(sys.argv[1]) if sys.argv[1:] else 200
    print_header("Noise", "Judged", "3 sd", "2 sd", "False promotion")
    for noise in NOISES:
        print_row(noise, *cost_row(noise, searches))
    print_header("Night", "The tuner's candidates", "Ideas", "Gain, sd")
    for night in NIGHTS:
        print_row(night, *sharing_row(night, searches // 10))


if __name__ == "__main__":
    main()
