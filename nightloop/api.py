"""For notebooks and scripts. What is named here keeps working from one release to the next.

Importing this loads no torch: the names that need it are loaded when they are first used.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nightloop.errors import InputError, NightloopError
from nightloop.runs.ledger.ledger import open_ledger
from nightloop.runs.ledger.records import Candidate, Point, Ruling, State, Trial, Verdict
from nightloop.runs.switch import PROGRAM
from nightloop.runs.views.leaderboard import Row, leaderboard
from nightloop.runs.views.read import read_search
from nightloop.runs.views.trial import TrialView, VerdictView, all_trials, all_verdicts
from nightloop.runs.workspace import open_workspace

__all__ = [
    "Anesthesia",
    "Candidate",
    "Generation",
    "InputError",
    "NightloopError",
    "Point",
    "Row",
    "Ruling",
    "Sampling",
    "Search",
    "State",
    "Submitted",
    "Trained",
    "Trial",
    "TrialView",
    "Verdict",
    "VerdictView",
    "anesthetize",
    "load_model",
    "open_search",
    "phi_hat",
]

_NEED_TORCH = {
    "Anesthesia": "nightloop.training.diagnostics.anesthesia",
    "anesthetize": "nightloop.training.diagnostics.anesthesia",
    "phi_hat": "nightloop.training.diagnostics.anesthesia",
    "Trained": "nightloop.training.long.checkpoint",
    "load_model": "nightloop.training.long.checkpoint",
    "Generation": "nightloop.training.long.generation",
    "Sampling": "nightloop.training.long.generation",
}

if TYPE_CHECKING:
    from nightloop.training.diagnostics.anesthesia import Anesthesia, anesthetize, phi_hat
    from nightloop.training.long.checkpoint import Trained, load_model
    from nightloop.training.long.generation import Generation, Sampling
else:
    # Type checkers must not see this, or they would accept any misspelt name.
    def __getattr__(name: str) -> Any:
        if name not in _NEED_TORCH:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_NEED_TORCH[name]), name)


def __dir__() -> list[str]:
    return __all__


@dataclass(frozen=True)
class Submitted:
    """The answer to a submission. Its fields are the keys of `submit --json`."""

    candidate: str
    verdict: Ruling | None
    """None while it waits in the queue."""
    reason: str
    repeat: bool
    """Whether the search had been given this candidate before."""


class Search:
    """A search in a workspace. Every call reads the ledger afresh, so the search may be running meanwhile."""

    def __init__(self, folder: Path) -> None:
        self._workspace = open_workspace(folder)

    def __repr__(self) -> str:
        return f"<Search {self._workspace.config.name} in {self._workspace.root}>"

    def trials(self) -> list[TrialView]:
        """List every trial in order of creation, with its candidate's name and parameters."""
        return all_trials(read_search(self._workspace).history)

    def curve(self, trial: int) -> list[Point]:
        """Give the training loss of a finished trial."""
        with open_ledger(self._workspace.ledger) as ledger:
            if trial not in dict(ledger.finished()):
                raise InputError(f"This search has no finished trial {trial}.")
            return ledger.finished_trial(trial)[2]

    def leaderboard(self, top: int | None = None) -> list[Row]:
        """List the champion, then the other candidates by their mean score."""
        return leaderboard(read_search(self._workspace, top).history, top)

    def verdicts(self) -> list[VerdictView]:
        """List every challenge to the champion, and how it ended."""
        return all_verdicts(read_search(self._workspace).history)

    def candidate(self, name: str = "champion") -> Candidate:
        """Find a candidate by its name, its id or the start of its id."""
        return read_search(self._workspace).history.find(name)

    def submit(
        self,
        model: Mapping[str, Any] | str | os.PathLike[str] | None = None,
        note: str = "",
        wait: bool = False,
        *,
        params: Mapping[str, Any] | None = None,
    ) -> Submitted:
        """Enter a candidate against the champion, as `nightloop submit` does.

        `model` is a setting, an anchor's name or a file. A search over a command takes none, but its working tree.
        It gets the champion's parameters, except for `params`.
        """
        if model is None:
            return self._submit(None, params, note, wait)
        if isinstance(model, Mapping):
            with tempfile.TemporaryDirectory() as folder:
                file = Path(folder, "submitted.json")
                file.write_text(json.dumps(dict(model)))
                return self._submit(str(file), params, note, wait)
        if Path(model).is_file():
            model = Path(model).absolute()
        return self._submit(os.fspath(model), params, note, wait)

    def _submit(self, entry: str | None, params: Mapping[str, Any] | None, note: str, wait: bool) -> Submitted:
        """Submit in a process of its own: Ray would take over a notebook's signals and environment."""
        command = [sys.executable, *PROGRAM, "-C", str(self._workspace.root), "submit-for-api", f"--note={note}"]
        if params:
            command.append(f"--params={json.dumps(dict(params))}")
        if wait:
            command.append("--wait")
        if entry is not None:
            command += ["--", entry]
        process = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
        if process.returncode:
            raise NightloopError(f"Submitting ended with status {process.returncode}.\n{process.stderr}".strip())
        answer = json.loads(process.stdout)
        if "error" in answer:
            if answer["is_input_error"]:
                raise InputError(answer["error"])
            raise NightloopError(answer["error"])
        return Submitted(
            candidate=answer["candidate"],
            verdict=answer["verdict"] and Ruling(answer["verdict"]),
            reason=answer["reason"],
            repeat=answer["repeat"],
        )


def open_search(folder: str | os.PathLike[str] = ".") -> Search:
    """Open the search of the nearest loop.yaml, in this folder or above it."""
    path = Path(folder).expanduser()
    if not path.exists():
        raise InputError(f"There is no folder {folder}.")
    return Search(path)
