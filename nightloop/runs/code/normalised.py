"""Digests of Python files that ignore comments, docstrings and layout, remembered from one snapshot to the next."""

import json
import logging
import sys
from collections.abc import Iterable
from pathlib import Path

from nightloop.runs.code.store import Store, digest_of, normalised_source
from nightloop.system.files import replacing

_log = logging.getLogger(__name__)


def normalised_digests(digests: Iterable[str], store: Store) -> dict[str, str]:
    """Give the normalised digest of each of these stored files. One that is not valid Python keeps its own.

    Parsing takes seconds in a large project, and from one submission to the next few files change.
    """
    known = _recall(store.normalised) if store.normalised else {}
    found = {digest: known.get(digest) or _normalised_digest(digest, store) for digest in digests}
    if store.normalised and not found.keys() <= known.keys():
        _remember(found, store.normalised)
    return found


def _normalised_digest(digest: str, store: Store) -> str:
    try:
        return digest_of(normalised_source(store.get(digest)))
    except SyntaxError:
        return digest


def _recall(path: Path) -> dict[str, str]:
    """What this version of Python has found before. Another may write the same code differently."""
    try:
        return dict(json.loads(path.read_bytes())[sys.version])
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def _remember(digests: dict[str, str], path: Path) -> None:
    try:
        with replacing(path) as draft:
            draft.write_text(json.dumps({sys.version: digests}))
    except OSError as error:
        _log.debug("%s was not written: %s", path, error)
