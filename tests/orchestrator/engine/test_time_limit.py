"""A search that is limited by time still ends with a verdict. The engine is real, and only its clock is not."""

import random
import time

import pytest

from nightloop.runs.ledger.records import State
from nightloop.training.job import Outcome
from tests.fake_search import FormulaWorker, engine_of
from tests.support import make_workspace

GAINS = (0.03, 0.06, 0.1, 0.2, 0.3)


class Clock:
    now = 1000.0


class TimedWorker(FormulaWorker):
    """A worker whose trial of 15 s takes one to three more to build and score."""

    def __init__(self, formula, clock, rng):
        super().__init__(formula, "abacus")
        self.ends = 0.0
        self._clock = clock
        self._rng = rng

    def launch(self, trial, job):
        super().launch(trial, job)
        self._formula(job)  # so that candidates draw their true scores in the order in which they begin
        self.ends = self._clock.now + 15 + self._rng.uniform(1, 3)

    def poll(self):
        return super().poll() if self._clock.now >= self.ends else None


def first_run(folder, seed, monkeypatch):
    """Five minutes on two workers from three starts. One candidate in three gains on the best start; the rest lose."""
    rng = random.Random(seed)
    noise = rng.uniform(0.01, 0.02)
    levels = iter([1.5, 1.55, 1.7])
    truths = {}

    def score(job):
        key = repr((job.model, job.params))
        if key not in truths:
            change = -rng.choice(GAINS) if rng.random() < 1 / 3 else rng.uniform(0, 0.3)
            truths[key] = next(levels, 1.5 + change)
        return Outcome(State.DONE, rng.gauss(truths[key], noise))

    clock = Clock()
    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    monkeypatch.setattr(time, "time", lambda: clock.now)
    task = {"start": ["tiny.json", "llama", "gpt2"]}
    make_workspace(
        folder, task=task, budget={"tokens": None, "trial": "15s"}, search={"strategy": "random", "seed": seed}
    )
    workers = [TimedWorker(score, clock, rng) for _ in range(2)]
    with engine_of(folder, seconds=300) as engine:
        while engine.stop_reason() is None:
            engine.turn(workers)
            clock.now = min([worker.ends for worker in workers if not worker.idle], default=clock.now + 1)
    return engine.history


@pytest.mark.parametrize("seed", range(3))
def test_five_minutes_of_short_trials_promote(tmp_path, monkeypatch, seed):
    history = first_run(tmp_path, seed, monkeypatch)
    assert 32 <= history.finished <= 38
    assert history.promotions >= 1
