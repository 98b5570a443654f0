"""Submissions and notes. What is malformed, forbidden or already known is turned away before it costs a trial."""

import os
import time
import unicodedata
from dataclasses import dataclass, replace
from typing import Any

from nightloop.config.overrides import checked_overrides, overridden
from nightloop.config.recipe import Params
from nightloop.config.space import same_value
from nightloop.errors import InputError
from nightloop.hooks.rounds import count_submissions, has_champion
from nightloop.orchestrator.engine.brief import write_brief
from nightloop.runs import switch as switches
from nightloop.runs.code.store import Code
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.ledger import open_ledger
from nightloop.runs.ledger.metadata import Rejection
from nightloop.runs.ledger.records import Candidate, Role, Ruling, Submission
from nightloop.runs.views.diff import mask_of
from nightloop.runs.views.read import SearchState, read_search
from nightloop.runs.workspace import Workspace, service_running
from nightloop.search.design import Design
from nightloop.search.proposal import candidate_of, recipe_edit
from nightloop.search.verdicts.submissions import answer, waiting
from nightloop.tasks.base import NamedDesign, Task
from nightloop.tasks.fingerprint import has_another_final_budget, require_same_task
from nightloop.tasks.registry import task_of

CHAMPION = "champion"
"""In place of a path, this submits the champion's own setting or code."""
LONGEST_NOTE = 1500
POLL_SECONDS = 0.25
_UNPRINTABLE = ("Cc", "Cs")
"""The Unicode categories of control characters and of lone surrogates."""


@dataclass(frozen=True, kw_only=True)
class Receipt:
    """The answer to a submission."""

    candidate: Candidate
    repeat: bool = False
    """Whether the search had this candidate already."""
    settled: tuple[Ruling, str] | None = None
    """The ruling and its reason, if there is none to wait for."""
    submission: int | None = None
    """Its number in the ledger, if it was queued."""

    def as_json(self) -> dict[str, Any]:
        verdict, reason = self.settled or (None, "it is in the queue")
        if self.repeat:
            reason = f"a repeat of {self.candidate.name}: {reason}"
        return {"candidate": self.candidate.id, "verdict": verdict, "reason": reason, "repeat": self.repeat}

    def updated(self, history: History) -> "Receipt":
        """Return the receipt as it stands now. Its candidate is another if the champion's parameters have changed."""
        if self.submission is None:
            return self
        submission = history.submissions[self.submission - 1]
        return replace(self, candidate=submission.candidate, settled=answer(history, submission))


def submit(
    workspace: Workspace, entry: str | NamedDesign | None, note: str, params: Params | None = None, sender: str = ""
) -> Receipt:
    """Queue a setting or some code for a verdict against the champion, unless the answer is known already.

    `entry` is a name or a path, or a design that has been read already, of which only the setting or code is used.
    It gets the champion's parameters, except for `params`, whose values may be text as it is typed.
    """
    note = _printable(note)
    search = read_search(workspace)
    history = search.history
    require_same_task(workspace, history, search.metadata)
    workspace.create_storage()

    task = task_of(workspace)
    code = None
    try:
        candidate, own_params = _read_candidate(task, history, entry, params or {}, note)
        code = candidate.code
        receipt = _answer_at_once(task, search, entry, candidate, own_params)
    except InputError as error:
        _record_rejection(workspace, history, code, str(error), note)
        raise
    if receipt is None:
        candidate = history.candidates.get(candidate.id, candidate)
        number = _enqueue(workspace, history, candidate, own_params, note, sender)
        return Receipt(candidate=candidate, submission=number)
    if receipt.settled and receipt.settled[0] is Ruling.REJECTED:
        _record_rejection(workspace, history, code, receipt.settled[1], note)
    return receipt


def _read_candidate(
    task: Task[Any], history: History, entry: str | NamedDesign | None, params: Params, note: str
) -> tuple[Candidate, Params]:
    """Read the submission, and the parameters that it sets itself."""
    config = task.workspace.config
    name, design = _read_entry(task, history, entry, has_params=bool(params))
    champion = history.champion()
    base = champion.params if champion else design.params
    own_params = checked_overrides(params, config.space, config.usual_params, base)
    design = replace(design, params=overridden(config.space, base, own_params))
    edit = note or _describe_own_params(champion, own_params)
    return candidate_of(config, design, name, Role.SUBMIT, champion, edit), own_params


def _answer_at_once(
    task: Task[Any], search: SearchState, entry: str | NamedDesign | None, candidate: Candidate, own_params: Params
) -> Receipt | None:
    """Return the receipt of a submission that is forbidden or known already, or None if it is to be queued."""
    history = search.history
    is_from_the_store = isinstance(entry, NamedDesign)
    if not is_from_the_store and (reason := task.why_submitting_is_barred(search)):
        return Receipt(candidate=candidate, settled=(Ruling.REJECTED, reason))

    for earlier in waiting(history):
        if _is_repeat_of(earlier, candidate, own_params):
            return Receipt(candidate=earlier.candidate, repeat=True, submission=earlier.id)
    if candidate.id in history.candidates:
        candidate = history.candidates[candidate.id]
        if settled := _earlier_answer(task, search, candidate):
            return Receipt(candidate=candidate, repeat=True, settled=settled)

    if reason := task.vet_submission(candidate, history, entry if isinstance(entry, str) else candidate.name):
        return Receipt(candidate=candidate, settled=(Ruling.REJECTED, reason))
    return None


def _record_rejection(workspace: Workspace, history: History, code: Code | None, reason: str, note: str) -> None:
    """Keep the rejection for the brief, as the agent's next round may be a new conversation."""
    if not history.trials:
        return
    snapshot = code.snapshot if code else None
    reason = mask_of(workspace)(reason)
    rejection = Rejection(reason=reason, note=note, submissions=len(history.submissions), snapshot=snapshot)
    with open_ledger(workspace.ledger) as ledger:
        ledger.update_metadata(last_rejection=rejection)
    if switches.read(workspace.root).enabled:
        write_brief(workspace, history)


def _read_entry(task: Task[Any], history: History, entry: str | NamedDesign | None, has_params: bool) -> NamedDesign:
    """Read the setting or the code that is submitted."""
    if isinstance(entry, NamedDesign):
        return entry
    takes_the_working_tree = task.section.traits.snapshots_project
    is_params_alone = has_params and entry is None and not takes_the_working_tree
    if entry != CHAMPION and not is_params_alone:
        return task.read_submission(entry)
    champion = history.champion()
    if champion is None:
        return task.start_designs()[0]
    return NamedDesign(champion.name.rpartition("~")[0] or champion.name, Design.of(champion))


def _describe_own_params(champion: Candidate | None, own_params: Params) -> str:
    """Return what stands for the note of a submission that has none."""
    return recipe_edit(champion, own_params) if champion else ""


def _is_repeat_of(earlier: Submission, candidate: Candidate, own_params: Params) -> bool:
    """Return whether a waiting submission is this candidate, or will be once it has the champion's parameters."""
    if earlier.candidate.id == candidate.id:
        return True
    return earlier.candidate.setting_id == candidate.setting_id and same_value(earlier.own_params, own_params)


def _earlier_answer(task: Task[Any], search: SearchState, candidate: Candidate) -> tuple[Ruling, str] | None:
    """Return how this very candidate fared against this very champion, if another verdict would be no different."""
    history = search.history
    if foul := history.fouls.get(candidate.id):
        return Ruling.REJECTED, foul.reason or ""
    crowning = history.champion_verdict
    if crowning is None or has_another_final_budget(task.workspace.config.budget, search.metadata):
        return None
    if candidate.id == crowning.challenger:
        return Ruling.TIE, "it is the champion"

    challenges = [verdict for verdict in history.verdicts[crowning.id :] if verdict.challenger == candidate.id]
    if challenges:
        last = challenges[-1]
        settled = (last.ruling, last.reason)
    elif candidate.id == crowning.champion:
        last = crowning
        settled = (Ruling.WORSE, "it was champion, and has been beaten")
    else:
        return None
    if last.ruling is Ruling.OPEN or not history.stands(last) or task.may_fare_better(search, candidate):
        return None
    return settled


def _enqueue(
    workspace: Workspace, history: History, candidate: Candidate, own_params: Params, note: str, sender: str
) -> int:
    """Put the submission in the ledger, where the engine finds it, and return its number."""
    with open_ledger(workspace.ledger, create=True) as ledger:
        return ledger.submit(
            candidate,
            trials_before=len(history.trials),
            verdicts_before=history.rulings,
            own_params=own_params,
            note=note,
            sender=sender,
        )


def leave_note(workspace: Workspace, text: str) -> None:
    """Store a note, which later agents read in their brief."""
    note = _printable(text).strip()
    if not note:
        raise InputError("The note is empty.")
    workspace.create_storage()
    with open_ledger(workspace.ledger, create=True) as ledger:
        ledger.add_note(note)
    if switches.read(workspace.root).enabled:
        write_brief(workspace)


def _printable(note: str) -> str:
    """Return the note with spaces in place of what cannot be printed. One that is too long is refused."""
    if len(note) > LONGEST_NOTE:
        raise InputError(f"The note has {len(note):,} characters. Keep it to {LONGEST_NOTE:,}.")
    return "".join(" " if unicodedata.category(character) in _UNPRINTABLE else character for character in note)


def is_attended(workspace: Workspace) -> bool:
    """Return whether an engine is running, or a service is about to start one."""
    root = workspace.root
    return workspace.engine_running() or (switches.read(root).enabled and service_running(root))


def wait(workspace: Workspace, seconds: float) -> bool:
    """Wait until every submission has its verdict, and return whether they do. It gives up if no engine is up."""
    deadline = time.monotonic() + seconds
    pending = _has_pending(workspace)
    while pending and time.monotonic() < deadline and is_attended(workspace):
        time.sleep(POLL_SECONDS)
        pending = _has_pending(workspace)
    if pending:  # the engine may have given its last verdict just before it stopped
        pending = _has_pending(workspace)
    _note_that_the_owner_is_active(workspace)
    return not pending


def _has_pending(workspace: Workspace) -> bool:
    """Return whether a submission has no verdict yet, or a loop's agent has no champion to improve on."""
    if not workspace.ledger.exists():
        return False
    with open_ledger(workspace.ledger):  # which upgrades an old ledger, and explains a damaged one
        count, pending = count_submissions(str(workspace.ledger))
    if count == 0 and switches.read(workspace.root).enabled:
        return not has_champion(str(workspace.ledger))
    return pending > 0


def _note_that_the_owner_is_active(workspace: Workspace) -> None:
    """Tell the loop that the user's own agent session is still at work. The loop's headless agent does not count."""
    if switches.read(workspace.root).enabled and switches.AGENT_MARK not in os.environ:
        with switches.editing(workspace.root) as switch:
            switch.reminders = 0
            switch.owner_seen = time.time()


def last_answer(workspace: Workspace) -> dict[str, Any] | None:
    """Return the receipt of the latest submission as it stands now, as JSON."""
    history = read_search(workspace).history
    if not history.submissions:
        return None
    latest = history.submissions[-1]
    return Receipt(candidate=latest.candidate, settled=answer(history, latest)).as_json()
