"""The words that follow a trial's result, in a table and in the live display."""

from pathlib import Path

from nightloop.cli.output import printable
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Role, Trial
from nightloop.runs.views.causes import cause_of, has_a_cause
from nightloop.runs.views.format import headline
from nightloop.runs.views.leaderboard import Standing
from nightloop.runs.views.scores import ScoreWriter, at_rung
from nightloop.search.walk.parentage import describe_edit


def trial_note(
    history: History, scores: ScoreWriter, trial: Trial, log: Path | None = None, names_seed: bool = True
) -> str:
    """Say what there is to know of a trial: why it has no score, and what it tries."""
    reason = cause_of(trial, log).detail if has_a_cause(trial) else headline(trial.reason)
    edit = _edit_tried(history, scores, trial)
    note = "; ".join(filter(None, [reason, edit]))
    if names_seed and not note and not _is_first(history, trial):
        note = f"seed {trial.seed}"
    if trial.state.finished and trial.inputs != history.inputs:
        note = f"({Standing.OUTDATED}) {note}"
    elif trial.sound and (breach := history.breach_in([trial])):
        note = f"({breach}) {note}"
    return printable(note).strip()


def _is_first(history: History, trial: Trial) -> bool:
    """A candidate's first trial tries its edit. A later one, and any in a comparison, only tries another seed."""
    return history.trials_of(trial.candidate)[0].id == trial.id and trial.proposer != Role.COMPARE


def _edit_tried(history: History, scores: ScoreWriter, trial: Trial) -> str:
    if not _is_first(history, trial):
        return _climb(history, scores, trial)
    return describe_edit(history, history.candidates[trial.candidate], scores.trial_from_parent(trial))


def _climb(history: History, scores: ScoreWriter, trial: Trial) -> str:
    """For a candidate's first trial at a rung, recall its latest score at another."""
    earlier = [other for other in history.trials_of(trial.candidate) if other.id < trial.id]
    scored = [other for other in earlier if other.sound]
    if not scored or not history.final_budget or any(other.budget == trial.budget for other in earlier):
        return ""
    return f"was {scores.of_trial(scored[-1])}{at_rung(history, scored[-1].budget)}"
