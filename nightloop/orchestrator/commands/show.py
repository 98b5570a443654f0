"""`nightloop show`: find a candidate, and gather what the ledger and the trials' folders have of it."""

from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Candidate
from nightloop.runs.views.candidate import CandidateView, TrialOutputs, candidate_view
from nightloop.runs.views.read import SearchState
from nightloop.runs.workspace import Workspace
from nightloop.tasks.command.outputs import Outputs


def look_up(workspace: Workspace, search: SearchState, name: str) -> CandidateView:
    """Describe the candidate that has this name or id, or the start of this id, or that is the `champion`."""
    candidate = search.history.find(name)
    return candidate_view(workspace, search, candidate, outputs_of(workspace, search.history, candidate))


def outputs_of(workspace: Workspace, history: History, candidate: Candidate) -> TrialOutputs | None:
    """List the files that the candidate's best trial wrote. Only trials of a project's own code write any."""
    if not history.traits.snapshots_project:
        return None
    outputs = Outputs(workspace.trials)
    trial = outputs.best_trial(history, candidate.id)
    if trial is None:
        return None
    return TrialOutputs(
        trial=trial.id,
        folder=str(outputs.folder_of(trial.id)),
        files=outputs.files_of(trial.id),
        removed=outputs.removed_from(trial.id),
    )
