"""Whole searches whose scores come from formulas, so that every decision in them can be repeated.

Each function runs one night in the folder that it is given.
"""

import json
import math
import random
from functools import partial

from nightloop.orchestrator.commands.submit import submit
from nightloop.orchestrator.engine.engine import Engine
from nightloop.orchestrator.engine.pacing import Limits
from nightloop.orchestrator.engine.plan import comparison_plan
from nightloop.runs.ledger.ledger import open_ledger
from nightloop.runs.ledger.records import State
from nightloop.runs.workspace import Workspace
from nightloop.search.verdicts.comparison import results
from nightloop.tasks.designs import find_designs
from nightloop.tasks.opening import open_task
from nightloop.training.job import Outcome
from tests.fake_search import FormulaWorker, in_process, search
from tests.support import ATTENTION, MLP, make_project, make_workspace, stack

LM_SPACE = {
    "train.lr": {"low": 1e-4, "high": 0.1, "log": True},
    "train.batch": [2, 4, 8],
    "train.optimizer": ["muon", "adamw"],
}
# Two choices under a condition would tie exactly in TPE, and rounding would pick between them. So momentum is a range.
COMMAND_SPACE = {
    "rate": {"low": 1e-4, "high": 1.0, "log": True},
    "layers": {"low": 1, "high": 4},
    "solver": ["adam", "sgd"],
    "momentum": {"low": 0.0, "high": 0.9, "when": {"solver": "sgd"}},
}
SCRIPT = """import math, os, random
LEVEL = {level}
noise = random.Random(os.environ['NIGHTLOOP_SEED'] + repr((LEVEL, rate, layers, solver))).gauss(0, {noise})
if rate > 0.5:
    raise OverflowError('diverged')
gain = 0.03 * layers + 0.05 * globals().get('momentum', 0.3)
print(1 - 1 / LEVEL + gain - 0.01 * math.log(rate / 0.03) ** 2 + noise)
"""
GATED = stack(ATTENTION, MLP | {"gated": True}, d_model=32)
LOST = Outcome(State.FAILED, reason="the worker died", machine_fault=True)


def lm_score(job):
    """The best model has a gated MLP and a rate of 0.01. Any other edit helps or harms a little, at random."""
    model = json.dumps(job.model, sort_keys=True)
    params = json.dumps(job.params, sort_keys=True)
    rate = job.params["train.lr"]
    if rate > 0.06:
        return Outcome(State.FAILED, reason="diverged")
    score = 2 + 0.1 * math.log(rate / 0.01) ** 2 - 0.01 * job.params["train.batch"]
    if '"gated": true' in model:
        score -= 0.2
    score += random.Random(model).gauss(0, 0.05)
    score += random.Random(f"{model} {params} {job.seed}").gauss(0, 0.01)
    return Outcome(State.DONE, score)


def lm_workspace(folder, strategy, seed=0, **changes):
    starts = ["tiny.json", "deep.json"]
    search_keys = {"strategy": strategy, "seed": seed}
    make_workspace(folder, task={"start": starts}, space=LM_SPACE, search=search_keys, **changes)
    (folder / "deep.json").write_text(json.dumps(stack(depth=3, d_model=32)))
    return folder


def command_project(folder, strategy, seed=0, noise=0.005, **task):
    """Its metric is maximised, where a language model's is minimised."""
    return make_project(
        folder,
        SCRIPT.format(level=4, noise=noise),
        committed=False,
        task={"metric": "accuracy", "direction": "maximize", **task},
        space=COMMAND_SPACE,
        search={"strategy": strategy, "seed": seed},
    )


def submit_level(folder, level, noise=0.005):
    """A higher level is better code, and level 0 divides by zero."""
    (folder / "train.py").write_text(SCRIPT.format(level=level, noise=noise))
    submit(Workspace(folder), None, f"level {level}")


def unreliable(formula, seed):
    """A machine that loses some attempts and starves others, which then get a flattering score."""
    rng = random.Random(seed)

    def attempt(job):
        draw = rng.random()
        if draw < 0.35:
            return LOST
        if draw < 0.5:
            return Outcome(State.DONE, 1.0, reason="starved")
        return formula(job)

    return attempt


def lm(folder, strategy, trials=50, seed=0, workers=1):
    search(lm_workspace(folder, strategy, seed), trials, lm_score, workers)


def command(folder, strategy, trials=50, seed=0, workers=1):
    search(command_project(folder, strategy, seed), trials, in_process, workers)


def lm_submissions(folder):
    """Under `none`, a gated MLP is submitted, and then a model that is merely wider."""
    search(lm_workspace(folder, "none"), formula=lm_score)
    for name, setting in {"gated.json": GATED, "wide.json": stack(d_model=64)}.items():
        (folder / name).write_text(json.dumps(setting))
        submit(Workspace(folder), name, "")
        search(folder, formula=lm_score)


def command_none(folder):
    search(command_project(folder, "none"), formula=in_process)
    for level in (2, 8):
        submit_level(folder, level)
        search(folder, formula=in_process)


def command_submissions(folder, workers=1):
    """Code that is better, worse, failing and hardly different arrives while the parameters are being tuned."""
    command_project(folder, "optuna")
    search(folder, formula=in_process, workers=workers, turns=9)
    for level in (8, 2, 0, 8.01):
        submit_level(folder, level)
        search(folder, formula=in_process, workers=workers, turns=14 // workers)
    search(folder, 80, in_process, workers)


def command_deterministic(folder):
    """No seed changes a score, so nothing is rerun."""
    command_project(folder, "random", noise=0, deterministic=True)
    search(folder, 12, in_process)
    for level in (8, 2):
        submit_level(folder, level, noise=0)
    search(folder, 24, in_process)


def lm_unreliable(folder):
    search(lm_workspace(folder, "optuna"), 70, unreliable(lm_score, seed=1), workers=2)


def command_unreliable(folder):
    """The first run loses every trial. In the later ones, some trials of a submission's verdict are spoiled."""
    command_project(folder, "random")
    search(folder, 10, lambda job: LOST)
    machine = unreliable(in_process, seed=2)
    search(folder, 20, machine)
    submit_level(folder, 8)
    search(folder, 60, machine)


def lm_noisy(folder):
    """Luck is as large as the true differences, so that a champion meets one challenger after another."""

    def noisy(job):
        luck = random.Random(f"{sorted(job.params.items())} {job.seed}").gauss(0, 0.05)
        return Outcome(State.DONE, 2 + 0.01 * math.log(job.params["train.lr"] / 0.01) ** 2 + luck)

    search(lm_workspace(folder, "random"), 200, noisy)


def lm_killed(folder):
    """The engine is killed every few turns, with trials in flight, and the limit is raised once."""
    lm_workspace(folder, "mcmc")
    for _ in range(4):
        search(folder, 30, lm_score, workers=2, turns=5)
    search(folder, 50, lm_score, workers=2)


def lm_moved(folder):
    """Under a time budget, a search goes on on other hardware, where earlier scores do not compare."""
    lm_workspace(folder, "optuna", budget={"tokens": None, "trial": "10s"})
    search(folder, 25, lm_score, device="abacus")
    search(folder, 50, lm_score, device="slide rule")


def lm_ladder(folder):
    """Depth costs in a short trial and pays in a long one. A gated MLP is submitted halfway."""

    def by_budget(job):
        outcome = lm_score(job)
        if outcome.score is None:
            return outcome
        shortness = math.log(32_000 / job.budget.tokens, 16)
        depth = job.model["forward"][0]["layer_loop"]["iteration"]
        return Outcome(State.DONE, outcome.score + 0.3 * shortness + (0.15 * shortness - 0.1) * math.log(depth))

    lm_workspace(folder, "auto", budget={"final_tokens": 32_000})
    search(folder, 60, by_budget, turns=30)
    (folder / "gated.json").write_text(json.dumps(GATED))
    submit(Workspace(folder), "gated.json", "")
    search(folder, 60, by_budget)


def comparison(folder, seeds=4):
    """Compares four models on an unreliable machine. Returns the comparison's own history, and its results."""
    lm_workspace(folder, "none")
    (folder / "gated.json").write_text(json.dumps(GATED))
    (folder / "wide.json").write_text(json.dumps(stack(d_model=64)))
    workspace = Workspace(folder)
    entries = []
    for name in ("tiny.json", "deep.json", "gated.json", "wide.json"):
        entries += find_designs(workspace, name)
    plan = comparison_plan(workspace, entries, seeds, "validation", report=lambda text: None)
    workers = [FormulaWorker(unreliable(lm_score, seed=3), "abacus")]
    with plan.workspace.engine_lock(), open_ledger(plan.workspace.ledger, create=True) as ledger:
        engine = Engine(plan, open_task(plan.workspace, ledger, report=lambda text: None), ledger, Limits())
        while not engine.stop_reason():
            engine.turn(workers)
    return engine.history, results(engine.history, entries, search_seed=0, seeds=seeds)


NIGHTS = {
    "lm-auto": partial(lm, strategy="auto", trials=40),
    "lm-optuna": partial(lm, strategy="optuna"),
    "lm-mcmc": partial(lm, strategy="mcmc"),
    "lm-random": partial(lm, strategy="random"),
    "lm-grid": partial(lm, strategy="grid"),
    "lm-none": lm_submissions,
    "lm-auto-3-workers": partial(lm, strategy="auto", trials=30, workers=3),
    "lm-unreliable": lm_unreliable,
    "lm-noisy": lm_noisy,
    "lm-killed": lm_killed,
    "lm-moved": lm_moved,
    "lm-ladder": lm_ladder,
    "command-auto": partial(command, strategy="auto", trials=40),
    "command-optuna": partial(command, strategy="optuna"),
    "command-mcmc": partial(command, strategy="mcmc"),
    "command-random": partial(command, strategy="random"),
    "command-grid": partial(command, strategy="grid"),
    "command-none": command_none,
    "command-submissions": command_submissions,
    "command-submissions-3-workers": partial(command_submissions, workers=3),
    "command-deterministic": command_deterministic,
    "command-unreliable": command_unreliable,
}
