"""Nightloop's own search on a tuning problem, as a user's script would meet it: with its reruns and its verdicts."""

from benchmarks.replay import replay
from benchmarks.tuning.problems import Problem
from nightloop.config.loop_yaml import Config
from nightloop.runs.code.store import Code
from nightloop.runs.ledger.history import History
from nightloop.search import strategy
from nightloop.search.design import Design
from nightloop.search.walk.moves import Moves

TASK = {"kind": "command", "run": "train {seed}", "metric": "loss", "direction": "minimize"}
CODE = Code(id="script", snapshot="")


def search(problem: Problem, *, seed: int, trials: int, workers: int = 1, propose=strategy.propose) -> History:
    """The history at the end of a search with this limit. It is not told whether the problem has noise."""
    config = Config(task=TASK, space=problem.written_space, search={"seed": seed})
    start = Design(CODE, problem.start(seed))
    moves = Moves(config.search.locks, [start], context=0, space=config.space)

    def score(candidate, trial):
        return problem.trial(candidate.params, seed, trial.seed)

    *_, history = replay(config, [("start", start)], moves, propose, score, trials, workers, config.objective)
    return history
