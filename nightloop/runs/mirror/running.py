"""The curves of the long trials that are running. The ledger gets a curve only at its end, so these go by a file."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from nightloop.runs.ledger.records import Point
from nightloop.runs.workspace import Workspace
from nightloop.system.files import replacing

Curves = Mapping[int, Sequence[Point]]
"""By the number of the trial."""

_log = logging.getLogger(__name__)


def write_running(workspace: Workspace, curves: Curves) -> None:
    """Leave the curves for the mirror. A disk that refuses them stops nothing."""
    try:
        if curves:
            with replacing(_path(workspace)) as draft:
                draft.write_text(json.dumps(curves))
        else:
            _path(workspace).unlink(missing_ok=True)
    except OSError as error:
        _log.debug("The running trials' curves were not written: %s", error)


def read_running(workspace: Workspace) -> Curves:
    try:
        curves = json.loads(_path(workspace).read_text())
    except FileNotFoundError:
        return {}
    return {int(trial): [Point(*point) for point in curve] for trial, curve in curves.items()}


def _path(workspace: Workspace) -> Path:
    return workspace.search / "running.json"
