"""One `nightloop eval`: find the text, take a device, and measure."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nightloop.config.loop_yaml import Workers
from nightloop.config.space import is_number
from nightloop.connectome.about import read_about
from nightloop.errors import InputError
from nightloop.models.parse import parse
from nightloop.orchestrator.commands.trained_text import find_corpus
from nightloop.orchestrator.workers.allocation import allocate_single_worker
from nightloop.runs.mirror.training import TrainingMirror
from nightloop.runs.workspace import Workspace, find_root
from nightloop.training.data.chat import ANY_MARK, MARKS
from nightloop.training.data.corpus import Corpus, Tokens
from nightloop.training.data.documents import Source, whole_documents
from nightloop.training.data.prepare import Report
from nightloop.training.data.sources import own_files
from nightloop.training.device import Hardware
from nightloop.training.diagnostics.anesthesia import AnesthesiaTest, anesthesia_test
from nightloop.training.diagnostics.diagnose import diagnose
from nightloop.training.long.checkpoint import GRAPH, Card, Trained
from nightloop.training.long.evaluation import Score, evaluate, evaluation_windows, scored_windows
from nightloop.training.threads import take_free_cores


@dataclass(frozen=True, kw_only=True)
class EvalOptions:
    """What to measure, and on which text."""

    data: Sequence[str]
    """Files or folders. With none, the text is a split of the model's own corpus."""
    test: bool
    tokens: int
    context: int | None
    chunk: int
    diagnostics: bool
    heat_maps: Path | None
    anesthesia: AnesthesiaTest | None


def evaluate_model(
    trained: Trained, folder: Path, here: Path, options: EvalOptions, tell: Report
) -> tuple[Score, dict[str, Any]]:
    """Returns the score of the model from `folder`, and all else that was found, under its keys in `eval --json`."""
    card = trained.card
    root = find_root(here)
    workspace = Workspace(root) if root else None
    context = options.context or card.context
    _require_positions(card, context)

    tell("Reading the text")
    if options.data:
        text = ", ".join(options.data)
        stream = _given_text(trained, options.data, here)
    else:
        split = "test" if options.test else "validation"
        text = f"the {split} split"
        stream = _corpus(card, folder, here).tokens(split)
    windows = scored_windows(stream, card.context, options.tokens, context)

    findings: dict[str, Any] = {"text": text, "context": max(len(window.scored) for window in windows)}
    if card.graph:
        findings["wiring"] = read_about(folder / GRAPH).label
    if options.heat_maps:
        from nightloop.training.diagnostics.heat_maps import draw_couplings

        findings["heat_maps"] = [str(path) for path in draw_couplings(trained.model, options.heat_maps)]

    workers = workspace.config.workers if workspace else Workers()
    with allocate_single_worker(workers) as resources:
        trained.model.to(Hardware.take(resources.threads, resources.gpu).device)
        take_free_cores(most=resources.threads)
        if options.anesthesia:
            tell("Sweeping the anesthesia")
            findings["anesthesia"] = anesthesia_test(trained, stream, options.anesthesia)
        if options.diagnostics:
            findings["diagnostics"] = _diagnostics(trained, stream, options.tokens)
        tell("Scoring")
        return evaluate(trained, windows, options.chunk), findings


def log_evaluation(
    card: Card, here: Path, options: EvalOptions, remarks: Sequence[str], score: Score, findings: Mapping[str, Any]
) -> str | None:
    """Add the results to the training's MLflow run, if `here` is in a workspace. Returns MLflow's fault, if any.

    `remarks` say how the model was loaded, where that was not as usual.
    """
    root = find_root(here)
    if root is None:
        return None
    split = "test" if options.test else "validation"
    variant = ["_".join(options.data) or split, *remarks]
    if options.context not in (None, card.context):
        variant.append(f"context_{options.context}")
    figures = asdict(score) | findings.get("diagnostics", {})
    figures |= {f"anesthesia.{key}": value for key, value in findings.get("anesthesia", {}).items() if is_number(value)}
    mirror = TrainingMirror(Workspace(root), card.id, card.name, card.plan)
    mirror.log_evaluation(variant, figures)
    return mirror.fault


def _require_positions(card: Card, context: int) -> None:
    if not card.setting:
        return
    root = parse(card.setting).root
    if root["positions"] == "learned" and context > root["max_len"]:
        raise InputError(f"This model has learned {root['max_len']} positions, so --context cannot be {context}.")


def _diagnostics(trained: Trained, stream: Tokens, tokens: int) -> dict[str, float]:
    if not trained.card.setting:  # a model file's mechanisms are not known
        return {}
    return diagnose(trained.model, evaluation_windows(stream, trained.card.context, tokens))


def _corpus(card: Card, folder: Path, here: Path) -> Corpus:
    if corpus := find_corpus(card, folder, here):
        return corpus
    raise InputError(
        f"`eval` needs a text to score. A model's folder holds none, and the token files that {card.name} was trained "
        f"on are not here. Name any text, as in `nightloop eval {folder} --data FILE`. For the model's own splits, "
        "run it in the workspace that trained it, after `nightloop data prepare` if its runs folder is gone."
    )


def _given_text(trained: Trained, entries: Sequence[str], here: Path) -> Tokens:
    """The documents that `--data` names, as one stream of tokens."""
    codec = trained.codec
    paths = [path for entry in entries for path in own_files(entry, here, here / "runs")]
    documents = []
    for path in paths:
        for text, _ in whole_documents(Source(path)):
            if ANY_MARK.search(text) and "user" not in codec.marks:
                raise InputError(f"{path} holds chat records, and this model was trained on none.")
            documents.append(np.array(codec.encode(text, MARKS["end"]), np.int32))
    if not documents:
        raise InputError(f"There is no text in {', '.join(entries)}.")
    return np.concatenate([[codec.marks["end"]], *documents])
