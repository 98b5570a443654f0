"""Print the trials of a language model's night, with scores from a formula, to see how the policy spends its time.

python -m benchmarks.ladder.night TRIAL FINAL TOTAL [WORKERS [SEED]]    # as in 15s 4m 32m 2
"""

import math
import random
import sys

from benchmarks.ladder.clocked import clocked_search
from nightloop.config.loop_yaml import Config
from nightloop.models.anchors import ANCHORS
from nightloop.models.files import read_document
from nightloop.models.parse import parse
from nightloop.models.size import size
from nightloop.search.design import Design
from nightloop.search.ladder.plan import Plan
from nightloop.search.walk.moves import Moves

STARTS = ("recall", "recall-small", "nanochat")
VOCABULARY = 1024
OVERHEAD = 3.0
NOISE = 0.005
FLOPS_PER_SECOND = 6e10


def true_loss(design: Design, seconds: float, context: int) -> float:
    """A scaling law, so that larger models start more slowly and end lower. Other edits help or harm at random."""
    model = size(design.setting, context)
    tokens = FLOPS_PER_SECOND * seconds / model.flops
    law = 0.7 + 0.25 * (model.flops / 1e6) ** -0.3 + 0.3 * (tokens / 1e6) ** -0.4
    recall = 0 if design.setting.root.get("recall") else 0.3
    rate = 0.03 * math.log(design.params["train.lr"] / 0.02) ** 2
    return law + recall + rate + random.Random(design.setting.id).gauss(0, 0.01)


def main(trial: str, final: str, total: str, workers: str = "2", seed: str = "0") -> None:
    budget = {"trial": trial, "final": final, "total": total}
    config = Config(task={"kind": "lm"}, budget=budget, search={"seed": int(seed)})
    context = config.lm.context
    recipe = dict(config.usual_params)
    documents = {name: read_document(ANCHORS[name].path) for name in STARTS}
    settings = {name: parse(text, vocab_size=VOCABULARY, context=context) for name, text in documents.items()}
    starts = [(name, Design(setting, recipe)) for name, setting in settings.items()]
    moves = Moves(config.search.locks, [design for _, design in starts], context)

    def score(candidate, trial):
        luck = random.Random(f"{candidate.id} {trial.seed} {trial.budget}").gauss(0, NOISE)
        return true_loss(moves.design(candidate), trial.budget, context) + luck

    seconds = config.budget.total
    plan = Plan(
        budget=config.budget,
        seconds=seconds * int(workers),
        trials=math.inf,
        workers=int(workers),
        cost=lambda rung: rung + OVERHEAD,
    )
    print(plan.describe())
    history = clocked_search(config, starts, moves, score, seconds=seconds, workers=int(workers), overhead=OVERHEAD)
    for done in history.trials.values():
        candidate = history.candidates[done.candidate]
        truth = true_loss(moves.design(candidate), config.budget.final, context)
        what = f"{done.budget:4g}s {done.proposer:8} {candidate.name:18} seed {done.seed:2}"
        print(
            f"{done.id:4} {done.started / 60:6.1f}m {what} {done.score:.3f} (finally {truth:.3f}) {candidate.edit:.50}"
        )
    for verdict in history.verdicts:
        print(
            f"After {verdict.trials}: {history.candidates[verdict.challenger].name}, {verdict.ruling}. {verdict.reason}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
