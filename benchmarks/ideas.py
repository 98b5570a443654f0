"""What a stream of submissions costs, and how the trials are shared with the tuner, in simulated searches.

    python -m benchmarks.ideas [SEARCHES]    # 300 for false promotions, and fewer for the other figures

An agent sends its next idea as soon as the last has its verdict, or after a pause. Each is an edit to the champion's
code. Scores are in standard deviations of one trial.
"""

import math
import random
import sys
from collections import Counter
from dataclasses import dataclass, replace
from statistics import fmean, stdev
from unittest import mock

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
FIRST_RATE = 0.003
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

    One idea in six gains `gain`. Of the others a share `harmful` costs 1 to 5, and the rest do nothing. A share
    `shifting` of all ideas moves the best rate. `pause` is how many trials fit into the time that it thinks.
    """

    def __init__(
        self, noise, seed, *, gain=3.0, harmful=0.5, pause=0, shifting=0.0, first_rate_error=0.0, most_ideas=math.inf
    ):
        self.rng = random.Random(repr((noise, seed, gain)))
        self.luck = Luck(noise, seed, NIGHT_TRIALS)
        self.gain = gain
        self.harmful = harmful
        self.pause = pause
        self.shifting = shifting
        self.most_ideas = most_ideas
        self.start = Design(Code(id="start", snapshot=""), {"lr": FIRST_RATE})
        self.ideas = {"start": Idea(level=0.0, best_rate=FIRST_RATE * 10**first_rate_error)}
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
        if len(history.submissions) >= self.most_ideas:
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
        elif self.rng.random() < self.harmful:
            gain = -self.rng.uniform(1, 5)
        best_rate = parent.best_rate
        if self.rng.random() < self.shifting:  # so far that its gain is hidden at the champion's rate
            direction = 1 if best_rate < FIRST_RATE else -1
            best_rate *= 10 ** (direction * math.sqrt(self.gain / CURVATURE))
        return Idea(level=parent.level - gain, best_rate=best_rate, gain=gain)


def search(agent: Agent, seed: int, *, tuner: str, trials: int):
    """The history of a search with one worker."""
    config = Config(task=TASK, space=SPACE, search={"seed": seed, "strategy": tuner})
    moves = Moves(config.search.locks, [agent.start], context=0, space=config.space)
    starts = [("start", agent.start)]
    *_, history = replay(config, starts, moves, agent.propose, agent.score, trials, 1, config.task.objective)
    return history


def rulings(noise: str, searches: int, **traits) -> Counter:
    """How many ideas were judged, how many of those were gains, and so on."""
    counts = Counter(searches=searches)
    for seed in range(searches):
        agent = Agent(noise, seed, **traits)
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
    harmful = rulings(noise, searches // 6, harmful=1)
    three = rulings(noise, searches // 6)
    two = rulings(noise, searches // 12, gain=2)
    nil = rulings(noise, searches, gain=0, harmful=0)
    return [
        f"{harmful['judged'] / harmful['searches']:.1f}",
        f"{three['judged'] / three['searches']:.1f}",
        f"{three['gains better'] / three['gains']:.0%}",
        f"{two['gains better'] / two['gains']:.0%}",
        f"{nil['searches that promoted'] / nil['searches']:.1%}",
    ]


NEVER_RESTS = ("tuner_rests", False)
NO_TURN = ("is_tuners_turn", False)
NO_RETUNING = ("retuning_trial", None)
"""The rules of sharing, by their functions in `strategy`, each with the answer that switches it off."""
NIGHTS = {
    "The rate is right, and the agent is slow": (NEVER_RESTS, {"pause": 12}),
    "The rate is far off, and the queue is never empty": (NO_TURN, {"first_rate_error": 1.2}),
    "Half of the ideas need another rate": (NO_RETUNING, {"pause": 12, "shifting": 0.5}),
    "The same, with only 30 ideas": (NO_RETUNING, {"pause": 12, "shifting": 0.5, "most_ideas": 30}),
}


def sharing_row(night: str, searches: int) -> list[str]:
    """Each figure with the rule that matters on this night, and without it."""
    (rule, answer_if_off), traits = NIGHTS[night]
    with_rule = [night_of(traits, seed) for seed in range(searches)]
    with mock.patch.object(strategy, rule, return_value=answer_if_off):
        without = [night_of(traits, seed) for seed in range(searches)]
    cells = [
        " / ".join(f"{fmean(result[figure] for result in side):.0f}" for side in (with_rule, without))
        for figure in ("tuned", "ideas", "gain")
    ]
    differences = [first["gain"] - second["gain"] for first, second in zip(with_rule, without, strict=True)]
    return [*cells, f"{fmean(differences):+.1f} ± {stdev(differences) / math.sqrt(searches):.1f}"]


def night_of(traits: dict, seed: int) -> dict[str, float]:
    agent = Agent("Gaussian", seed, **traits)
    history = search(agent, seed, tuner="auto", trials=NIGHT_TRIALS)
    tuned = [candidate for candidate in history.candidates.values() if candidate.proposer not in tuple(Role)]
    gain = agent.truth(history.candidates[agent.start.id]) - agent.truth(history.champion())
    return {"tuned": len(tuned), "ideas": len(history.submissions), "gain": gain}


def main() -> None:
    searches = int(sys.argv[1]) if sys.argv[1:] else 300
    print_header("Noise", "Judged, all others harmful", "Judged, half nil", "3 sd", "2 sd", "False promotion")
    for noise in NOISES:
        print_row(noise, *cost_row(noise, searches))
    print_header("Night", "The tuner's candidates", "Ideas", "Gain, sd", "Difference")
    for night in NIGHTS:
        print_row(night, *sharing_row(night, searches // 20))


if __name__ == "__main__":
    main()
