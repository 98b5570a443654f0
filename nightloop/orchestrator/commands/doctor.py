"""The measurements behind `nightloop doctor`. They run in this process, on one worker's share of the machine.

Whatever the workspace's task is, the machine is tested for both built-in kinds: how fast it trains a language model,
and how it isolates a command.
"""

import platform
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import torch

from nightloop.config.loop_yaml import Config, Workers
from nightloop.config.recipe import Recipe
from nightloop.config.space import starting_params
from nightloop.errors import NightloopError
from nightloop.models.anchors import ANCHORS
from nightloop.models.canonical import canonical
from nightloop.models.files import load
from nightloop.orchestrator.commands.forecast import describe_ladder
from nightloop.orchestrator.workers.allocation import allocate_workers, usable_cores, usable_memory
from nightloop.runs.views.read import read_search
from nightloop.runs.workspace import Workspace, defaults_for
from nightloop.tasks.command.doctor import hidden_files, isolation_of
from nightloop.tasks.lm.ready import prepare_task, window_shape_of
from nightloop.tasks.resources import WorkerResources
from nightloop.training.data.baselines import count_baselines
from nightloop.training.device import Hardware
from nightloop.training.job import Outcome, TrainingJob, TrialBudget
from nightloop.training.trial import run_trial
from nightloop.training.warmup import tokens_per_second, warm_up

FEW_STEPS = 50
"""With fewer steps than this in a trial, the fastest model wins whatever its design."""
TIMING = TrialBudget(seconds=2)
LIBRARIES = ("nightloop", "torch", "ray", "mlflow", "optuna")


def check_up(workspace: Workspace | None, whole_trial: bool) -> dict[str, Any]:
    """Measure the machine, and return the findings as JSON. With `whole_trial`, also score llama on the task."""
    workers = workspace.config.workers if workspace else Workers()
    if workspace and (whole_trial or workspace.config.task.traits.trains_models):
        config = workspace.config
    else:
        config = Config.model_validate({"task": {"kind": "lm"}}).with_defaults(defaults_for(workers))
    section = config.lm
    recipe = Recipe.from_params(starting_params(config.space, config.usual_params))

    scores = None
    with allocate_workers(workers, timed=config.budget.is_timed) as allocated:
        resources = allocated[0]
        hardware = Hardware.take(resources.threads, resources.gpu)
        warm_up(hardware)
        speed = tokens_per_second(hardware, window_shape_of(section), section.vocab_size, recipe, TIMING)
        if workspace and whole_trial:
            scores = _score_llama(workspace, recipe, resources, hardware)

    findings = {
        "versions": {"python": platform.python_version()} | {name: version(name) for name in LIBRARIES},
        "cores": usable_cores(),
        "memory": usable_memory(),
        "gpus": torch.cuda.device_count(),
        "workers": len(allocated),
        "worker_memory": resources.memory,
        "hardware": hardware.describe(),
        "tokens_per_second": speed,
        "trial": _size_of_a_trial(config, recipe, speed),
        "isolation": isolation_of(workspace),
        "hidden": hidden_files(workspace) if workspace else [],
    }
    if workspace and workspace.config.budget.is_ladder:
        search = read_search(workspace)
        metadata = replace(search.metadata, workers=len(allocated)) if workers.address == "local" else search.metadata
        findings["ladder"] = describe_ladder(workspace.config, search.history, metadata, tokens_per_second=speed)
    if scores:
        findings["scores"] = scores
    return findings


def _size_of_a_trial(config: Config, recipe: Recipe, speed: float) -> dict[str, float]:
    """Return the seconds, tokens and steps of one trial at that many tokens a second."""
    budget = config.budget
    tokens = budget.tokens or int(speed * (budget.trial or 0))
    tokens_per_step = recipe.batch * config.lm.context
    return {"seconds": budget.trial or tokens / speed, "tokens": tokens, "steps": max(1, tokens // tokens_per_step)}


def _score_llama(
    workspace: Workspace, recipe: Recipe, resources: WorkerResources, hardware: Hardware
) -> dict[str, float]:
    """Run one whole trial of llama on the task, and return its score beside the count baselines."""
    task = prepare_task(workspace, report=lambda text: None)
    job = TrainingJob(
        model=canonical(load(ANCHORS["llama"].path, vocab_size=task.corpus.vocab_size)),
        params=recipe.params,
        seed=0,
        corpus=task.corpus.folder,
        window_shape=task.window_shape,
        budget=task.budget,
        memory=resources.memory,
    )
    *_, outcome = run_trial(job, hardware)
    assert isinstance(outcome, Outcome)
    if outcome.score is None:
        raise NightloopError(f"llama got no score on this task: {outcome.reason}.")
    return {"llama": outcome.score} | count_baselines(task.corpus, task.window_shape)
