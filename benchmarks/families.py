"""Short searches with real trials: what grafts, leaps, the families' turns and lock groups do for `auto`.

    python -m benchmarks.families CORPUS_FOLDER [--start llama rnn] [--seconds 1] [--seeds 4]

Each search is `make run` in small: two workers, and 34 trials with the reruns. Trials run on a clock of CPU time, and
one that several searches ask for is trained once.
"""

import argparse
import math
import tempfile
from collections import Counter
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple
from unittest import mock

import yaml

from benchmarks.replay import replay
from nightloop.config.recipe import Recipe
from nightloop.models.canonical import canonical
from nightloop.orchestrator.engine.plan import search_plan
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Role
from nightloop.runs.workspace import Workspace
from nightloop.search import strategy
from nightloop.search.design import Design
from nightloop.search.proposers.families import family_of
from nightloop.training.data.corpus import Corpus

TRIALS = 34
WORKERS = 2
STARTS = ("llama", "gpt2", "mistral", "looped", "llama-shared", "rnn")
SWITCHES = {
    "grafts": ("nightloop.search.proposers.auto.graft_offers", lambda situation, surrogate: []),
    "turns": ("nightloop.search.proposers.auto.trailing_family", lambda situation: []),
    "leaps": ("nightloop.search.proposers.walk_offers.leap", lambda moves, design, rng: design),
}
"""For each part of `auto`, its function and one that does nothing."""
METHODS = {"auto": (), "no locks": ("locks",), "chains alone": tuple(SWITCHES)}
"""What each method leaves out."""


class Outcome(NamedTuple):
    """What one search came to."""

    promotions: int
    champion: float
    """The champion's mean score."""
    other_family: float
    """The best score outside the champion's family."""
    spread: Counter
    """How many of the proposed candidates each family had."""


def search(score, starts, seconds: float, training_tokens: int, seed: int, without=(), trials=TRIALS) -> History:
    """One search, in which `score(design, seed)` stands for a trial."""
    loop_yaml = {
        "task": {"kind": "lm", "start": list(starts)},
        "budget": {"trial": f"{seconds}s"},
        "search": {"seed": seed, "locks": {"builtin": "locks" not in without}},
    }
    with tempfile.TemporaryDirectory() as folder, ExitStack() as patches:
        Path(folder, "loop.yaml").write_text(yaml.safe_dump(loop_yaml))
        plan = search_plan(Workspace(Path(folder)).fitted_to(training_tokens))
        for part in SWITCHES.keys() & set(without):
            patches.enter_context(mock.patch(*SWITCHES[part]))

        def run(candidate, trial):
            return score(plan.moves.design(candidate), trial.seed)

        *_, history = replay(plan.workspace.config, plan.starts, plan.moves, strategy.propose, run, trials, WORKERS)
    return history


def outcome(history: History) -> Outcome:
    champion = history.champion()
    families = {key: family_of(Design.of(candidate)) for key, candidate in history.candidates.items()}
    others = [candidate for candidate in history.ranked() if families[candidate.id] != families[champion.id]]
    proposed = [candidate for candidate in history.candidates.values() if candidate.proposer != Role.START]
    return Outcome(
        promotions=history.promotions,
        champion=history.loss(champion.id),
        other_family=history.loss(others[0].id) if others else math.nan,
        spread=Counter("+".join(sorted(families[candidate.id])) for candidate in proposed),
    )


@cache
def train(corpus: Path, seconds: float, design: Design, seed: int) -> float | None:
    from benchmarks.cpu_trial import cpu_trial  # it loads torch, which a simulated search does without

    score = cpu_trial(canonical(design.setting), Recipe.from_params(design.params), corpus, seconds, seed).score
    return score if math.isfinite(score) else None


def print_outcomes(method: str, outcomes: list[Outcome]) -> None:
    promoted = sum(1 for one in outcomes if one.promotions)
    champions = " ".join(f"{one.champion:.2f}" for one in outcomes)
    spread = sum((one.spread for one in outcomes), Counter())
    cells = [
        method,
        f"{promoted} of {len(outcomes)}",
        f"{fmean(one.champion for one in outcomes):.2f} ({champions})",
        f"{fmean(one.other_family for one in outcomes):.2f}",
        ", ".join(f"{family} {count}" for family, count in spread.most_common()),
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("corpus", type=Path, help="a prepared corpus, as under runs/.cache/corpora")
    parser.add_argument("--start", nargs="+", default=STARTS)
    parser.add_argument("--seconds", type=float, default=1.0)
    parser.add_argument("--seeds", type=int, default=4)
    arguments = parser.parse_args()

    score = partial(train, arguments.corpus, arguments.seconds)
    run = partial(search, score, arguments.start, arguments.seconds, Corpus(arguments.corpus).count("train"))
    print("| Method | Promoted | Champion | Best of another family | Candidates by family |\n|---|---|---|---|---|")
    for method, without in METHODS.items():
        print_outcomes(method, [outcome(run(seed, without)) for seed in range(arguments.seeds)])


if __name__ == "__main__":
    main()
