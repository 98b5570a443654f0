"""One `nightloop train`: make or reopen the model's folder, and run the training."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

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
from nightloop.training.long.run import TrainingRun, TrainProgress
from nightloop.training.model_file.loader import ModelFileModule
from nightloop.training.threads import ThreadGovernor
from nightloop.training.trial import training_bytes

LOCK = ".lock"
PRECISIONS = {"bf16": torch.bfloat16, "fp32": torch.float32}


class Watcher(Protocol):
    """Whoever shows a training as it goes."""

    def begins(self, training: TrainingRun) -> None: ...

    def stepped(self, training: TrainingRun, progress: TrainProgress) -> None: ...


def run_training(
    workspace: Workspace, request: TrainRequest, report: Report, watcher: Watcher
) -> tuple[TrainingRun, str | None]:
    """Trains until the budget is spent or a signal comes. Returns the training, and why MLflow is behind if it is."""
    refuse_an_agent("`train`")
    plan = plan_training(workspace, request, report)
    with allocate_single_worker(workspace.config.workers, request.threads) as resources:
        hardware = Hardware.take(resources.threads, resources.gpu)
        hardware = replace(hardware, precision=PRECISIONS.get(request.precision, hardware.precision))
        governor = None if request.threads else ThreadGovernor(most=resources.threads)
        room = _windows_that_fit(plan, request, hardware.memory(resources.memory))
        with _locked(request.out):
            report("Building the model")
            card = _open_folder(plan, request)
            trained = Trained(model=_build_model(plan, request), codec=plan.corpus.codec, card=card)
            training = TrainingRun(request.out, trained, plan.corpus, plan.cycles, plan.options, hardware, room)
            mirror = TrainingMirror(workspace, card.id, card.name, card.plan)
            _run(training, request, mirror, watcher, governor)
    return training, mirror.fault


def _run(
    training: TrainingRun,
    request: TrainRequest,
    mirror: TrainingMirror,
    watcher: Watcher,
    governor: ThreadGovernor | None,
) -> None:
    record = training.record
    status = "FAILED"
    try:
        with stop_signals() as stop:
            watcher.begins(training)
            for progress in training.run(stop.is_set, request.prompt, request.compiled):
                if governor:
                    governor.adjust()
                watcher.stepped(training, progress)
                # Only what is saved goes to MLflow, so that a kill doubles nothing.
                if progress.validation and not record.finished:
                    mirror.catch_up(record.entries, "RUNNING")
        status = "FINISHED" if record.finished else "KILLED"
    except ModelError as error:
        raise NightloopError(f"{request.out / CODE}: {error}.") from None
    finally:
        mirror.catch_up(record.entries, status)


def _windows_that_fit(plan: TrainPlan, request: TrainRequest, memory: int) -> int:
    """The most windows that one pass may take. A batch that the user has stated must fit whole."""
    windows = max(cycle.recipe.batch for cycle in plan.cycles)
    if not isinstance(plan.model, Setting):
        return windows
    while (needed := training_bytes(plan.model, windows, plan.context)) > memory:
        is_stated = "train.batch" in request.recipe
        if is_stated or windows == 1:
            advice = "Lower --batch and raise --accumulate, or lower --context." if is_stated else "Lower --context."
            raise InputError(f"This needs about {needed / 1e9:,.1f} GB, and there are {memory / 1e9:,.1f}. {advice}")
        windows //= 2
    return windows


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
    conditions = _conditions(plan)
    if (out / CARD).exists():
        card = checkpoint.read_card(out)
        _require_same(out, Recipe().params | card.plan, json.loads(json.dumps(conditions)))
        return card

    codec = plan.corpus.codec
    subject = plan.subject
    card = Card(
        id=uuid.uuid4().hex,
        name=subject.name,
        setting=canonical(plan.model) if isinstance(plan.model, Setting) else None,
        context=plan.context,
        vocab_size=codec.vocab_size,
        marks=codec.marks,
        tokenizer=codec.id,
        graph=conditions["the graph"],
        corpus=os.path.relpath(plan.corpus.folder, out),
        plan=conditions,
        cycles=[{"end": cycle.end, "recipe": cycle.recipe.params} for cycle in plan.cycles],
        found={"recipe": dict(subject.params), "tokens": subject.found.tokens} if subject.found else None,
        lineage=_lineage(plan),
    )
    checkpoint.create_folder(out, card, codec, plan.graph, plan.model_source)
    return card


def _lineage(plan: TrainPlan) -> list[dict[str, str]]:
    """What the model comes from: the training whose weights it starts with, and the candidates of the search."""
    parent = plan.parent
    if not parent:
        return plan.subject.lineage
    inherited = {"name": parent.name, "edit": f"trained as {parent.id[:12]}, whose weights this model began with"}
    return [*parent.lineage, inherited, *plan.subject.lineage]


def _conditions(plan: TrainPlan) -> dict[str, Any]:
    """All that the result depends on. The keys are stored in the card, and appear in messages."""
    return {
        "the model": plan.model.id if plan.model_source is None else digest_of(plan.model_source)[:12],
        "the text": plan.corpus.id,
        "the graph": read_about(plan.graph).id if plan.graph else None,
        "from": plan.parent.id if plan.parent else None,
        "context": plan.context,
        **plan.cycles[0].recipe.params,
        **plan.options.model_dump(),
        "beta2": plan.options.beta2,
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
