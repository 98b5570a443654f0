"""One `nightloop train`: make or reopen the model's folder, and run the training."""

import json
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import nn

from nightloop.config.recipe import Recipe
from nightloop.connectome.about import read_about
from nightloop.errors import InputError, NightloopError
from nightloop.models.canonical import canonical
from nightloop.models.compiler import build
from nightloop.models.setting import Setting
from nightloop.orchestrator.commands.guard import refuse_an_agent
from nightloop.orchestrator.commands.train_plan import TrainPlan, TrainRequest, plan_training
from nightloop.orchestrator.workers.allocation import allocate_single_worker
from nightloop.runs.code.store import digest_of
from nightloop.runs.mirror.training import TrainingMirror
from nightloop.runs.workspace import Workspace
from nightloop.system.signals import stop_signals
from nightloop.training.data import tokenizer
from nightloop.training.data.prepare import Report
from nightloop.training.device import Hardware
from nightloop.training.learner import ModelError
from nightloop.training.long import checkpoint, warm_start
from nightloop.training.long.checkpoint import CARD, CODE, GRAPH, LAST, Card, Trained
from nightloop.training.long.run import TrainingRun, TrainOptions, TrainProgress
from nightloop.training.model_file.loader import ModelFileModule
from nightloop.training.trial import training_bytes

LOCK = ".lock"
PRECISIONS = {"bf16": torch.bfloat16, "fp32": torch.float32}
OnStep = Callable[[TrainingRun, TrainProgress], None]


def run_training(
    workspace: Workspace, request: TrainRequest, report: Report, on_step: OnStep
) -> tuple[TrainingRun, str | None]:
    """Trains until the budget is spent or a signal comes. Returns the training, and why MLflow is behind if it is."""
    refuse_an_agent("`train`")
    plan = plan_training(workspace, request, report)
    with allocate_single_worker(workspace.config.workers, request.threads) as resources:
        hardware = Hardware.take(resources.threads, resources.gpu)
        hardware = replace(hardware, precision=PRECISIONS.get(request.precision, hardware.precision))
        _require_room(plan, hardware.memory(resources.memory))
        with _locked(request.out):
            report("Building the model")
            card = _open_folder(plan, request)
            trained = Trained(model=_build_model(plan, request), codec=plan.corpus.codec, card=card)
            training = TrainingRun(request.out, trained, plan.corpus, plan.recipe, request.options, hardware)
            mirror = TrainingMirror(workspace, card.id, plan.name, card.plan)
            _run(training, request, mirror, on_step)
    return training, mirror.fault


def _run(training: TrainingRun, request: TrainRequest, mirror: TrainingMirror, on_step: OnStep) -> None:
    record = training.record
    status = "FAILED"
    try:
        with stop_signals() as stop:
            for progress in training.run(stop.is_set, request.prompt, request.compiled):
                on_step(training, progress)
                # Only what is saved goes to MLflow, so that a kill doubles nothing.
                if progress.validation and not record.finished:
                    mirror.catch_up(record.entries, "RUNNING")
        status = "FINISHED" if record.finished else "KILLED"
    except ModelError as error:
        raise NightloopError(f"{request.out / CODE}: {error}.") from None
    finally:
        mirror.catch_up(record.entries, status)


def _require_room(plan: TrainPlan, memory: int) -> None:
    if not isinstance(plan.model, Setting):
        return
    needed = training_bytes(plan.model, plan.recipe.batch, plan.context)
    if needed > memory:
        raise InputError(
            f"This needs about {needed / 1e9:,.1f} GB, and there are {memory / 1e9:,.1f}. "
            "Lower --batch and raise --accumulate, or lower --context."
        )


@contextmanager
def _locked(out: Path) -> Iterator[None]:
    """Holds the folder against other trainings."""
    if _holds_other_files(out):
        raise InputError(f"{out} holds other files. Name a new folder with --out.")
    out.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(out / LOCK, timeout=0):
            for draft in out.glob(".*.draft"):
                draft.unlink()
            yield
    except Timeout:
        raise NightloopError(f"Another training is writing to {out}.") from None


def _holds_other_files(out: Path) -> bool:
    if out.is_file():
        return True
    if (out / CARD).exists():
        return False
    names = {path.name for path in out.glob("[!.]*")}
    if (out / LOCK).exists():  # a start that was killed before it wrote the card may have left these
        names -= {tokenizer.FILE, GRAPH, CODE}
    return bool(names)


def _open_folder(plan: TrainPlan, request: TrainRequest) -> Card:
    """Creates the model's folder, or checks that the one which is there holds the same training."""
    out = request.out
    conditions = _conditions(plan, request.options)
    if (out / CARD).exists():
        card = checkpoint.read_card(out)
        _require_same(out, Recipe().params | card.plan, json.loads(json.dumps(conditions)))
        return card

    codec = plan.corpus.codec
    card = Card(
        id=uuid.uuid4().hex,
        name=plan.name,
        setting=canonical(plan.model) if isinstance(plan.model, Setting) else None,
        context=plan.context,
        vocab_size=codec.vocab_size,
        marks=codec.marks,
        tokenizer=codec.id,
        graph=conditions["the graph"],
        corpus=os.path.relpath(plan.corpus.folder, out),
        plan=conditions,
    )
    checkpoint.create_folder(out, card, codec, plan.graph, plan.model_source)
    return card


def _conditions(plan: TrainPlan, options: TrainOptions) -> dict[str, Any]:
    """All that the result depends on. The keys are stored in the card, and appear in messages."""
    return {
        "the model": plan.model.id if plan.model_source is None else digest_of(plan.model_source)[:12],
        "the text": plan.corpus.id,
        "the graph": read_about(plan.graph).id if plan.graph else None,
        "from": plan.parent.id if plan.parent else None,
        "context": plan.context,
        **plan.recipe.params,
        **options.model_dump(),
    }


def _require_same(out: Path, was: dict[str, Any], now: dict[str, Any]) -> None:
    for key in was | now:
        if was.get(key) != now.get(key):
            raise InputError(
                f"{out} holds a training in which {key} was {was.get(key)}, not {now.get(key)}. "
                f"Repeat the first command to carry on; or name a new folder, perhaps with `--from {out}`."
            )


def _build_model(plan: TrainPlan, request: TrainRequest) -> nn.Module:
    """The model with its first weights, which are the parent's if it has one."""
    torch.manual_seed(request.options.seed)
    model: nn.Module
    if isinstance(plan.model, Setting):
        model = build(plan.model, plan.graph)
    else:
        model = ModelFileModule(request.out / CODE, plan.corpus.codec.vocab_size, plan.graph)

    has_begun = (request.out / LAST).exists()
    if request.source and plan.parent and not has_begun:
        parent = checkpoint.read(checkpoint.weights_file(request.source), plan.parent)
        warm_start.inherit(model, parent.tensors)
    return model
