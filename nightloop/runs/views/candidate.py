"""All that is known of one candidate, for `show` and for the agent's tool of that name."""

from dataclasses import asdict, dataclass
from typing import Any

from nightloop.config.loop_yaml import Config
from nightloop.config.recipe import PREFIX
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Candidate
from nightloop.runs.views.diff import diff_from_parent
from nightloop.runs.views.leaderboard import Row, row_of
from nightloop.runs.views.passes import passes_of
from nightloop.runs.views.read import SearchState
from nightloop.runs.views.trial import TrialView, VerdictView, trial_view, verdict_view
from nightloop.runs.workspace import Workspace


@dataclass(frozen=True, kw_only=True)
class TrialOutputs:
    """The files that one trial wrote."""

    trial: int
    folder: str
    files: dict[str, int]
    """The size in bytes of each file that is still there, by its name."""
    removed: list[str]
    """The names of those that were removed to save disk."""

    @property
    def is_empty(self) -> bool:
        return not self.files and not self.removed


@dataclass(frozen=True, kw_only=True)
class LineageStep:
    """One of the candidates on the way from a start candidate, with its row if it has a score."""

    candidate: Candidate
    row: Row | None

    def as_json(self) -> dict[str, Any]:
        return {"candidate": self.candidate.id, "name": self.candidate.name, "edit": self.candidate.edit}


@dataclass(frozen=True, kw_only=True)
class CandidateView:
    """A candidate, with its score, its trials and its history."""

    candidate: Candidate
    row: Row | None
    passes: float | None
    """Over the training text, in one of its trials."""
    lineage: list[LineageStep]
    """From the start candidate down to this one."""
    verdicts: list[VerdictView]
    """Those in which it was the challenger or the champion."""
    diff: list[str]
    """From its parent, if it has one."""
    outputs: TrialOutputs | None
    trials: list[TrialView]

    def as_json(self) -> dict[str, Any]:
        """Give what `show --json` prints. The fields of the candidate and of its row stand at the top level."""
        row: dict[str, Any] = {"candidate": self.candidate.id, "score": None}
        if self.row:
            row = asdict(self.row)
        return {
            **asdict(self.candidate),
            **row,
            "passes": self.passes,
            "lineage": [step.as_json() for step in self.lineage],
            "verdicts": [verdict.as_json() for verdict in self.verdicts],
            "diff": self.diff,
            "outputs": self.outputs and asdict(self.outputs),
            "trials": [trial.as_json() for trial in self.trials],
        }


def candidate_view(
    workspace: Workspace, search: SearchState, candidate: Candidate, outputs: TrialOutputs | None
) -> CandidateView:
    history = search.history
    verdicts = [verdict for verdict in history.verdicts if candidate.id in (verdict.challenger, verdict.champion)]
    return CandidateView(
        candidate=candidate,
        row=row_of(history, candidate),
        passes=passes_of(search, candidate.id),
        lineage=lineage_of(history, candidate),
        verdicts=[verdict_view(history, verdict) for verdict in verdicts],
        diff=diff_from_parent(workspace, history, candidate),
        outputs=outputs,
        trials=[trial_view(history, trial) for trial in history.trials_of(candidate.id)],
    )


def lineage_of(history: History, candidate: Candidate) -> list[LineageStep]:
    return [LineageStep(candidate=step, row=row_of(history, step)) for step in history.lineage(candidate)]


def describe_scaling(config: Config, history: History, row: Row) -> str | None:
    """As in `at 8m: lr 0.014, batch 16`. On a ladder a recipe is a short trial's, and is scaled for a longer one."""
    if not (history.final_budget and row.budget):
        return None
    scaled = config.params_at(row.params, row.budget)
    changes = [
        f"{name.removeprefix(PREFIX)} {value}" for name, value in scaled.items() if value != row.params.get(name)
    ]
    if not changes:
        return None
    return f"at {history.describe_budget(row.budget)}: {', '.join(changes)}"
