"""One `nightloop export`: measure a trained model, and write it as a folder that needs no nightloop."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nightloop.connectome.about import read_about
from nightloop.errors import InputError
from nightloop.orchestrator.commands.trained_text import find_corpus
from nightloop.orchestrator.workers.allocation import usable_cores
from nightloop.system.files import move, remove_folder
from nightloop.training.data.corpus import Corpus
from nightloop.training.data.prepare import Report
from nightloop.training.export.folder import write_model
from nightloop.training.export.model_card import Findings, model_card
from nightloop.training.export.scores import score_splits
from nightloop.training.long import checkpoint
from nightloop.training.long.checkpoint import GRAPH, LAST, Trained
from nightloop.training.threads import take_free_cores


def export_model(
    folder: Path, out: Path, here: Path, *, last: bool, run_code: bool, tell: Report
) -> tuple[Trained, Findings]:
    """Exports the model in `folder` to `out`, which appears whole or not at all. Returns what its card says."""
    _require_unused(out)
    take_free_cores(most=usable_cores())
    trained = checkpoint.load_model(folder, last=last, run_code=run_code)
    with _drafting(out) as draft:
        tell("Writing the model")
        write_model(trained, folder, draft)
        tell("Scoring it for its card")
        findings = _findings(trained, folder, last, find_corpus(trained.card, folder, here))
        (draft / "README.md").write_text(model_card(trained, findings), "utf-8")
    return trained, findings


def _require_unused(out: Path) -> None:
    is_empty_folder = out.is_dir() and not any(out.iterdir())
    if os.path.lexists(out) and not is_empty_folder:
        raise InputError(f"{out} exists already, and an export overwrites nothing. Name a new folder with --out.")


@contextmanager
def _drafting(out: Path) -> Iterator[Path]:
    """Yields a folder to write. If the block ends well, its files are those of `out`."""
    draft = out.with_name(f".{out.name}.{os.getpid()}.draft")
    draft.mkdir(parents=True)
    try:
        yield draft
        _require_unused(out)
        if out.is_dir():  # it stays, as the user's shell may stand in it
            for file in list(draft.iterdir()):
                move(file, out / file.name)
        else:
            move(draft, out)
    finally:
        remove_folder(draft)


def _findings(trained: Trained, folder: Path, last: bool, corpus: Corpus | None) -> Findings:
    card = trained.card
    facts = checkpoint.read(checkpoint.weights_file(folder, last), card).metadata
    log = checkpoint.read(folder / LAST, card).metadata["record"]["entries"] if (folder / LAST).exists() else []
    tokens = facts.get("tokens") or max((entry["tokens"] for entry in log), default=0)
    validations = (entry for entry in log if entry["tokens"] == tokens and "validation_loss" in entry)
    starts = [0, *(cycle["end"] for cycle in card.cycles)]
    return Findings(
        tokens=tokens,
        validation=next(validations, facts if "bits_per_byte" in facts else None),
        cycles=[cycle for cycle, start in zip(card.cycles, starts, strict=False) if start < tokens],
        scores=score_splits(trained, corpus) if corpus else {},
        training_tokens=corpus.count("train") if corpus else None,
        wiring=read_about(folder / GRAPH) if card.graph else None,
    )
