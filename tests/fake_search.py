"""The real engine, ledger and proposers, around a worker whose scores come from a formula."""

import io
import math
import os
import random
import time
from contextlib import chdir, contextmanager, redirect_stdout, suppress
from unittest import mock

from nightloop.orchestrator.engine.engine import Engine
from nightloop.orchestrator.engine.pacing import Limits
from nightloop.orchestrator.engine.plan import search_plan
from nightloop.orchestrator.engine.session import turn_until_stopped
from nightloop.orchestrator.engine.status import Display
from nightloop.orchestrator.workers.protocol import Attempt, AttemptResult, Pool, Worker
from nightloop.runs.ledger.history import hardware_key
from nightloop.runs.ledger.ledger import open_ledger
from nightloop.runs.ledger.records import Point, State
from nightloop.runs.workspace import Workspace
from nightloop.tasks.command.job import CommandJob
from nightloop.tasks.command.trial import run_command
from nightloop.tasks.opening import open_task, settled
from nightloop.tasks.resources import WorkerResources
from nightloop.training.job import Outcome


def landscape(job, best_rate=0.008):
    """Best at one rate and with a gated MLP, with a little noise from the seed."""
    noise = random.Random(repr((job.model, sorted(job.params.items()), job.seed))).gauss(0, 0.005)
    rate = 0.1 * math.log(job.params["train.lr"] / best_rate) ** 2
    return Outcome(State.DONE, score=2 + rate - 0.2 * ("'gated': True" in repr(job.model)) + noise)


def really(job):
    """The command itself, with no Ray around it."""
    return list(run_command(job))[-1]


def in_process(job):
    """Runs the candidate's train.py, with its parameters as globals. It reads its data from the working tree."""
    source = job.store.get(job.store.files(job.code)["train.py"].digest)
    printed = io.StringIO()
    try:
        with chdir(job.tree.root), redirect_stdout(printed), mock.patch.dict(os.environ, NIGHTLOOP_SEED=str(job.seed)):
            exec(source, dict(job.params))
    except ArithmeticError as error:
        return Outcome(State.FAILED, reason=repr(error))
    return Outcome(State.DONE, float(printed.getvalue().split()[-1]))


class FormulaWorker(Worker):
    """A worker whose trial is over by the next turn, with the outcome that `formula` gives for its job."""

    attempt = None

    def __init__(self, formula, device):
        self.resources = WorkerResources(threads=1, memory=10**10, gpu=None)
        self.created = time.monotonic()
        self.hardware = {"device": device}
        self.hardware_key = hardware_key(self.hardware)
        self._formula = formula
        self._job = None

    @property
    def idle(self):
        return self.attempt is None

    def launch(self, trial, job):
        curve = [] if isinstance(job, CommandJob) else [Point(50, 0.5, 5.0), Point(100, 1.0, 4.0)]
        self.attempt = Attempt(trial=trial, curve=curve)
        self._job = job

    def poll(self):
        attempt = self.attempt
        if attempt is None:
            return None
        self.attempt = None
        outcome = self._formula(self._job)
        return AttemptResult(trial=attempt.trial, outcome=outcome, curve=attempt.curve, hardware=self.hardware)


class KilledError(Exception):
    """Stands in for a kill: nothing of the engine runs after it."""


class FormulaPool(Pool):
    """Workers that never keep the engine waiting, on a machine that kills it after so many turns."""

    workers = ()

    def __init__(self, workers, turns):
        self.workers = workers
        self._turns_left = turns

    def tend(self):
        return []

    def wait(self, seconds):
        self._turns_left -= 1
        if self._turns_left == 0:
            raise KilledError


class SilentDisplay(Display):
    """Shows nothing."""


@contextmanager
def engine_of(folder, trials=math.inf, seconds=math.inf):
    workspace = settled(Workspace(folder), report=lambda text: None)
    with workspace.engine_lock(), open_ledger(workspace.ledger, create=True) as ledger:
        task = open_task(workspace, ledger, report=lambda text: None)
        yield Engine(search_plan(workspace), task, ledger, Limits(trials, seconds))


def search(folder, trials=math.inf, formula=landscape, workers=1, turns=10_000, seconds=math.inf, device="abacus"):
    """Run the workspace's search, and return its engine. After `turns` that is dropped as a kill would drop it."""
    pool = FormulaPool([FormulaWorker(formula, device) for _ in range(workers)], turns)
    with engine_of(folder, trials, seconds) as engine, suppress(KilledError):
        reason = turn_until_stopped(engine, pool, SilentDisplay(), Engine.stop_reason, after_turn=lambda: None)
        engine.close(reason)
    return engine


def story(history):
    """All of a search but its timings."""
    return [
        (history.candidates[trial.candidate], trial.id, trial.seed, trial.proposer, trial.state, trial.score)
        for trial in history.trials.values()
    ]
