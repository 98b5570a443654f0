"""For notebooks and scripts. What is named here keeps working from one release to the next.

Importing this loads no torch: the names that need it are loaded when they are first used.
"""

import json
import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nightloop.errors import InputError, NightloopError
from nightloop.orchestrator.commands.child_engine import ask_a_child
from nightloop.rounding import format_estimate
from nightloop.runs.ledger.ledger import open_ledger
from nightloop.runs.ledger.records import Candidate, Point, Ruling, State, Trial, Verdict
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
    "optimize",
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
    from nightloop.orchestrator.commands.importing.command import Imported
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

    def champion(self) -> Row | None:
        """Give the champion's row, with its `params`, `score` and `metrics`, or None if there is no champion yet."""
        return next((row for row in self.leaderboard(top=1) if row.champion), None)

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

    def import_trials(
        self,
        path: str | os.PathLike[str],
        *,
        study: str | None = None,
        metric: str | None = None,
        negate: bool = False,
        params: Mapping[str, str] | None = None,
    ) -> "Imported":
        """Let the trials of an Optuna database, a CSV file or another search guide this one, as `import` does.

        `params` has the source's name for a parameter, by ours.
        """
        from nightloop.orchestrator.commands.importing.command import import_trials
        from nightloop.orchestrator.commands.importing.conversion import Choice

        choice = Choice(study=study, metric=metric, negate=negate, renamed=params or {})
        return import_trials(self._workspace, os.fspath(path), Path(), choice)

    def _submit(self, entry: str | None, params: Mapping[str, Any] | None, note: str, wait: bool) -> Submitted:
        words = ["submit-for-api", f"--note={note}", f"--params={json.dumps(dict(params or {}), default=_as_plain)}"]
        if wait:
            words.append("--wait")
        if entry is not None:
            words += ["--", entry]
        answer = ask_a_child(self._workspace.root, words, show=_show_nothing)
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


def optimize(
    function: Callable[..., Any],
    space: Mapping[str, Any],
    *,
    direction: str,
    trials: int,
    folder: str | os.PathLike[str],
    metric: str | None = None,
    constraints: Mapping[str, Mapping[str, float]] | None = None,
    deadline: float | str | None = None,
    workers: int | None = None,
    history: str | os.PathLike[str] | None = None,
    project: str | os.PathLike[str] | None = None,
    config: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Search:
    """Search for the parameters at which a function scores best, until the search in `folder` has `trials` trials.

    `function(params)` or `function(params, seed)` returns a number, or a dict of numbers of which `metric` is ranked.
    It runs in worker processes, in a private view of `project`, which by default is the working folder.
    `space` and `constraints` are as in loop.yaml, and `config` has any other of its sections. `deadline` is the time
    that one trial may take, and `history` is a file or a search whose trials are to guide this one.

    Ctrl-C stops the search in good order, and is then raised. The same call carries it on.
    """
    from nightloop.orchestrator.commands.optimize import default_project, set_up

    root = Path(folder).expanduser().resolve()
    settings = {"task": {}, **(config or {}), "space": space}
    given = {
        ("task", "direction"): direction,
        ("task", "metric"): metric,
        ("task", "constraints"): constraints,
        ("budget", "trials"): trials,
        ("budget", "trial"): deadline,
        ("workers", "count"): workers,
    }
    for (section, key), value in given.items():
        if value is not None:
            settings[section] = {**settings.get(section, {}), key: value}
    set_up(function, settings, root, Path(project).expanduser().resolve() if project else default_project(root))

    show = _show_on_stderr if progress else _show_nothing
    search = Search(root)
    if history is not None:
        show(f"{search.import_trials(history).summary}\n")
    try:
        ask_a_child(root, ["run-for-api"], show)
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(f"The same call carries the search on, and open_search({str(folder)!r}) has its results.")
        raise interrupt.with_traceback(None) from None
    champion = search.champion()
    if champion:
        score = format_estimate(champion.score, champion.interval)
        show(f"Champion: {champion.name}, with {score} at {json.dumps(champion.params)}.\n")
    return search


def _show_on_stderr(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)


def _show_nothing(text: str) -> None:
    pass


def _as_plain(value: Any) -> Any:
    """Turn one of NumPy's numbers or arrays into what JSON can hold."""
    if not hasattr(value, "tolist"):
        raise InputError(f"A {type(value).__name__} is no value of a parameter. Give one of those in `space`.")
    return value.tolist()
