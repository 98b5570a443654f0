"""Works out what `nightloop train` is to train, from its options, the task and any model that it starts from."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nightloop.config.recipe import Params, Recipe
from nightloop.connectome.about import read_about, sizes_of
from nightloop.errors import InputError
from nightloop.models.canonical import canonical
from nightloop.models.parse import parse
from nightloop.models.setting import Setting
from nightloop.orchestrator.commands.train_recipe import Found, Scale, cycles_for, found_at
from nightloop.runs.code.store import Code
from nightloop.runs.ledger.records import Candidate
from nightloop.runs.views.read import read_search
from nightloop.runs.workspace import Workspace
from nightloop.search.design import Design
from nightloop.tasks.lm.designs import read_design
from nightloop.tasks.lm.ready import prepare_task
from nightloop.tasks.names import resolve
from nightloop.training.data.corpus import Corpus
from nightloop.training.data.prepare import Report
from nightloop.training.long import checkpoint, warm_start
from nightloop.training.long.checkpoint import CARD, Card
from nightloop.training.long.cycles import Cycle
from nightloop.training.long.run import TrainOptions


@dataclass(frozen=True, kw_only=True)
class TrainRequest:
    """What the user asked for. Whatever is None comes from the candidate, the task, or `source`."""

    name: str | None
    """An anchor, a file or a candidate."""
    out: Path
    recipe: Params
    options: TrainOptions
    source: Path | None = None
    """The folder of a trained model, whose weights are the start."""
    context: int | None = None
    rank: int | None = None
    precision: str = "auto"
    threads: int | None = None
    compiled: bool = False
    prompt: str = ""


@dataclass(frozen=True, kw_only=True)
class Subject:
    """What a request names: a model, with its recipe and its history."""

    name: str
    model: Setting | Code
    params: Params
    found: Found | None = None
    lineage: list[dict[str, str]] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class TrainPlan:
    """A request with every gap filled."""

    subject: Subject
    model: Setting | Code
    """The subject's, made to fit this training."""
    model_source: bytes | None
    """The model file, if the model is code."""
    cycles: list[Cycle]
    options: TrainOptions
    context: int
    corpus: Corpus
    graph: Path | None
    parent: Card | None
    """The card of the model that it starts from."""


def plan_training(workspace: Workspace, request: TrainRequest, report: Report) -> TrainPlan:
    """Resolves a request, and prepares its text."""
    task = workspace.config.lm
    parent = None
    codec = None
    parent_graph = None
    if request.source:
        parent = checkpoint.read_card(request.source)
        codec = checkpoint.read_codec(request.source, parent)
        parent_graph = checkpoint.checked_graph(request.source, parent)
    context = request.context or (parent.context if parent else task.context)

    search = workspace
    workspace = workspace.changed(task=task.model_copy(update={"prefix": 1, "output": context}))
    begun = checkpoint.read_card(request.out) if (request.out / CARD).exists() else None
    workspace.kept_corpus = begun.plan["the text"] if begun else None
    ready = prepare_task(workspace, report, codec=codec)

    options = request.options
    if begun and options.floor is None:  # the default schedule may have changed since
        options = options.model_copy(update={"floor": begun.plan["floor"]})
    scale = Scale(
        options=options,
        context=context,
        training_tokens=ready.corpus.count("train"),
        defaults=workspace.config.defaults,
    )

    if parent_graph and ready.graph and read_about(parent_graph).id != read_about(ready.graph).id:
        raise InputError(
            f"{request.source} was trained on another graph than task.wiring. Remove that key to keep its own."
        )
    graph = parent_graph or ready.graph

    demands = {"vocab_size": ready.corpus.vocab_size, "context": context, "wiring": sizes_of(graph)}
    subject = _find_subject(search, _with_fitted_defaults(workspace, scale), request, parent, demands)
    model = subject.model
    if isinstance(model, Setting):
        model = _fitted(model, demands, request.rank)
        if parent and parent.setting:
            warm_start.require_compatible(parse(parent.setting), model)
        if not model.wired:
            graph = None
    return TrainPlan(
        subject=subject,
        model=model,
        model_source=workspace.store.model_source(model) if isinstance(model, Code) else None,
        cycles=_resumed_cycles(begun, request.recipe)
        if begun
        else cycles_for(subject.params, subject.found, request.recipe, scale),
        options=options,
        context=context,
        corpus=ready.corpus,
        graph=graph,
        parent=parent,
    )


def _with_fitted_defaults(workspace: Workspace, scale: Scale) -> Workspace:
    """The workspace with the default recipe for the first cycle."""
    if scale.first_tokens() < scale.first_end():
        budget = workspace.config.budget.only(seconds=scale.options.seconds, tokens=None)
    else:
        budget = workspace.config.budget.only(seconds=None, tokens=scale.first_end())
    return workspace.changed(budget=budget).fitted_to(scale.training_tokens)


def _find_subject(
    search: Workspace, fitted: Workspace, request: TrainRequest, parent: Card | None, demands: dict[str, Any]
) -> Subject:
    """What the request names, or else the parent. A file gets the default recipe of `fitted`."""
    if not request.name:
        if parent and parent.setting:
            return Subject(name=parent.name, model=parse(parent.setting), params=parent.params)
        raise InputError("Name what to train: an anchor, a file, a candidate or `champion`.")

    named = resolve(request.name, search.root, lambda: search)
    if isinstance(named, Candidate):
        history = read_search(search).history
        found = found_at(history, named, search.config)
        return Subject(
            name=named.name,
            model=Design.of(named).setting,
            params=found.params if found else named.params,
            found=found,
            lineage=[{"name": step.name, "edit": step.edit} for step in history.lineage(named)],
        )
    path, *others = named
    if others:
        raise InputError(f"{request.name} is a group of anchors. Name one; `nightloop anchors` lists them.")
    design = read_design(fitted, demands, path)
    return Subject(name=path.stem, model=design.setting, params=design.params)


def _resumed_cycles(begun: Card, stated: Params) -> list[Cycle]:
    """The cycles that a training began with, whatever the search and the defaults have become since."""
    stored = begun.cycles or [{"end": begun.plan["tokens"], "recipe": begun.params}]
    cycles = [Cycle(end=cycle["end"], recipe=Recipe.from_params(cycle["recipe"])) for cycle in stored]
    # With what is stated now, so that a value which differs is refused.
    cycles[0] = Cycle(end=cycles[0].end, recipe=Recipe.from_params({**begun.params, **stated}))
    return cycles


def _fitted(setting: Setting, demands: dict[str, Any], rank: int | None) -> Setting:
    """The setting with this training's vocabulary and context, which need not be those of the search."""
    document = canonical(setting)
    document.pop("vocab_size", None)
    if document.get("max_len", 0) < demands["context"]:
        document.pop("max_len", None)
    if rank:
        _set_rank(document, rank)
    return parse(document, **demands)


def _set_rank(document: dict[str, Any], rank: int) -> None:
    brains = []
    for stage in document["forward"]:
        brain = stage.get("connectome", stage.get("layer_loop", {}).get("brain"))
        if brain is not None:
            brains.append(brain)
    if not brains:
        raise InputError("--rank is for a model with a whole connectome, and this has none.")
    for brain in brains:
        brain["rank"] = rank
