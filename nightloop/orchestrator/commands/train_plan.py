"""Works out what `nightloop train` is to train, from its options, the task and any model that it starts from."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nightloop.config.recipe import PREFIX, Params, Recipe
from nightloop.connectome.about import read_about, sizes_of
from nightloop.errors import InputError
from nightloop.models.canonical import canonical
from nightloop.models.parse import parse
from nightloop.models.setting import Setting
from nightloop.runs.code.store import Code
from nightloop.runs.workspace import Workspace
from nightloop.search.design import Design
from nightloop.tasks.designs import find_designs
from nightloop.tasks.lm.designs import read_design
from nightloop.tasks.lm.ready import prepare_task
from nightloop.training.data.corpus import Corpus
from nightloop.training.data.prepare import Report
from nightloop.training.long import checkpoint, warm_start
from nightloop.training.long.checkpoint import CARD, Card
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
class TrainPlan:
    """A request with every gap filled."""

    name: str
    model: Setting | Code
    model_source: bytes | None
    """The model file, if the model is code."""
    recipe: Recipe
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

    budget = workspace.config.budget.model_copy(
        update={"trial": request.options.seconds, "tokens": request.options.tokens}
    )
    workspace = workspace.changed(task=task.model_copy(update={"prefix": 1, "output": context}), budget=budget)
    begun = checkpoint.read_card(request.out) if (request.out / CARD).exists() else None
    workspace.kept_corpus = begun.plan["the text"] if begun else None
    ready = prepare_task(workspace, report, codec=codec)
    workspace = workspace.fitted_to(ready.corpus.count("train"))

    if parent_graph and ready.graph and read_about(parent_graph).id != read_about(ready.graph).id:
        raise InputError(
            f"{request.source} was trained on another graph than task.wiring. Remove that key to keep its own."
        )
    graph = parent_graph or ready.graph

    demands = {"vocab_size": ready.corpus.vocab_size, "context": context, "wiring": sizes_of(graph)}
    name, model, params = _find_model(workspace, request, parent, begun, demands)
    if isinstance(model, Setting):
        model = _fitted(model, demands, request.rank)
        if parent and parent.setting:
            warm_start.require_compatible(parse(parent.setting), model)
        if not model.wired:
            graph = None
    return TrainPlan(
        name=name,
        model=model,
        model_source=workspace.store.model_source(model) if isinstance(model, Code) else None,
        recipe=Recipe.from_params({**params, **request.recipe}),
        context=context,
        corpus=ready.corpus,
        graph=graph,
        parent=parent,
    )


def _find_model(
    workspace: Workspace, request: TrainRequest, parent: Card | None, begun: Card | None, demands: dict[str, Any]
) -> tuple[str, Setting | Code, Params]:
    """The name, the model and the recipe that the request names. If it names none, they are the parent's."""

    def read_file(path: Path) -> Design:
        design = read_design(workspace, demands, path)
        if begun:  # the defaults may have changed since
            return replace(design, params=_params_of(begun))
        return design

    if request.name:
        (name, design), *others = find_designs(workspace, request.name, read_file)
        if others:
            raise InputError(f"{request.name} is a group of anchors. Name one; `nightloop anchors` lists them.")
        return name, design.setting, design.params
    if parent and parent.setting:
        return parent.name, parse(parent.setting), _params_of(parent)
    raise InputError("Name what to train: an anchor, a file, a candidate or `champion`.")


def _params_of(card: Card) -> Params:
    return {key: value for key, value in card.plan.items() if key.startswith(PREFIX)}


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
