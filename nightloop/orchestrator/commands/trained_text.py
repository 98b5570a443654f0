"""Finds the token files that a model was trained on. Its folder holds none, so that it can be passed on."""

from pathlib import Path

from nightloop.runs.workspace import Workspace, find_root
from nightloop.training.data.corpus import Corpus
from nightloop.training.long.checkpoint import Card


def find_corpus(card: Card, folder: Path, here: Path) -> Corpus | None:
    """Looks where the card says, and then in the workspaces that the user and the model's folder are in."""
    recorded = folder.resolve() / card.corpus
    if corpus := _corpus_at(recorded, card):
        return corpus
    for root in filter(None, map(find_root, (here, folder))):
        if corpus := _corpus_at(Workspace(root).corpora / recorded.name, card):
            return corpus
    return None


def _corpus_at(place: Path, card: Card) -> Corpus | None:
    if not place.is_dir():
        return None
    corpus = Corpus(place)
    return corpus if corpus.id == card.plan["the text"] else None
