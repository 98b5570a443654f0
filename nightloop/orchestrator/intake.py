"""Submissions and notes. What is malformed, forbidden or known is turned away before it costs a trial."""

import os
import time
import unicodedata
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nightloop.errors import InputError
from nightloop.hooks.rounds import count_submissions
from nightloop.orchestrator.plan import designs_named, first_code, script_name, working_tree
from nightloop.orchestrator.steward import write_brief
from nightloop.orchestrator.task import demands_of, present_seals, require_same_task
from nightloop.runs import switch as switches
from nightloop.runs.code import Code, essence
from nightloop.runs.config import CommandTask
from nightloop.runs.leaderboard import Snapshot, snapshot
from nightloop.runs.ledger import open_ledger
from nightloop.runs.model_file import checked_essence
from nightloop.runs.protect import Seal, breach
from nightloop.runs.records import Candidate, Ruling, State
from nightloop.runs.space import starting_params, within
from nightloop.runs.workspace import Workspace, service_running
from nightloop.search.moves import Design
from nightloop.search.proposal import candidate_of
from nightloop.search.submissions import answer

LONGEST_NOTE = 1500
POLL_SECONDS = 0.25


@dataclass(frozen=True)
class Receipt:
    candidate: Candidate
    repeat: bool = False
    settled: tuple[Ruling, str] | None = None
    """The verdict, if none need be waited for."""

    def as_json(self) -> dict[str, Any]:
        verdict, reason = self.settled or (None, "it is in the queue")
        reason = f"a repeat of {self.candidate.name}: {reason}" if self.repeat else reason
        return {"candidate": self.candidate.id, "verdict": verdict, "reason": reason, "repeat": self.repeat}


def submit(workspace: Workspace, entry: str | None, note: str) -> Receipt:
    """It gets the champion's parameters, so that only the code or the setting is on trial."""
    config, search, note = workspace.config, snapshot(workspace), _printable(note)
    history, champion = search.history, search.history.champion()
    require_same_task(workspace, history, search.facts)
    workspace.create_storage()
    name, design = _read(workspace, entry)
    if champion:
        design = replace(design, params=within(config.space, champion.params, config.usual_params))
    candidate = candidate_of(config, design, name, "submit", champion, note)
    if isinstance(config.task, CommandTask) and (reason := _forbidden(workspace, search)):
        return Receipt(candidate, settled=(Ruling.REJECTED, reason))

    everyone = [*filter(None, [champion]), *history.submissions, *history.ranked(), *history.candidates.values()]
    if known := next((one for one in everyone if one.setting_id == candidate.setting_id), None):
        candidate = history.candidates.get(known.id, known)
        if history.title and candidate is champion:
            return Receipt(candidate, True, (Ruling.TIE, "it is the champion"))
        if settled := answer(history, candidate.id):
            dethroned = any(one.challenger == candidate.id and one.ruling.crowns for one in history.verdicts)
            former = dethroned and settled[0] in (Ruling.BETTER, Ruling.TIE)
            return Receipt(
                candidate, True, (Ruling.WORSE, "it was champion, and has been beaten") if former else settled
            )
    elif candidate.code and isinstance(config.task, CommandTask):
        _require_sound_edits(workspace, candidate.code, champion)
    elif candidate.code:
        _try_out(workspace, candidate.code, candidate, entry or "")
    if all(candidate.id != one.id for one in history.submissions):
        with open_ledger(workspace.ledger, create=True) as ledger:
            ledger.submit(candidate)
    return Receipt(candidate, repeat=known is not None)


def leave_note(workspace: Workspace, text: str) -> None:
    if not (text := _printable(text).strip()):
        raise InputError("The note is empty.")
    workspace.create_storage()
    with open_ledger(workspace.ledger, create=True) as ledger:
        ledger.add_note(text)
    write_brief(workspace)


def _printable(note: str) -> str:
    if len(note) > LONGEST_NOTE:
        raise InputError(f"The note has {len(note):,} characters. Keep it to {LONGEST_NOTE:,}.")
    return "".join(" " if unicodedata.category(sign) in ("Cc", "Cs") else sign for sign in note)


def is_attended(workspace: Workspace) -> bool:
    """Whether an engine is running, or a service is about to start one."""
    root = workspace.root
    return workspace.engine_running() or (switches.read(root).enabled and service_running(root))


def wait(workspace: Workspace, seconds: float) -> bool:
    """Whether every submission has its verdict. It returns early if nobody is there to give one."""
    deadline = time.monotonic() + seconds
    while pending := workspace.ledger.exists() and _pending(workspace):
        if time.monotonic() >= deadline or not is_attended(workspace):
            pending = _pending(workspace)
            break
        time.sleep(POLL_SECONDS)
    if switches.read(workspace.root).enabled and switches.AGENT_MARK not in os.environ:
        with switches.editing(workspace.root) as switch:
            switch.reminders, switch.owner_seen = 0, time.time()
    return not pending


def _pending(workspace: Workspace) -> bool:
    with open_ledger(workspace.ledger):  # for its upgrade, and its errors
        return count_submissions(str(workspace.ledger))[1] > 0


def last_answer(workspace: Workspace) -> dict[str, Any] | None:
    history = snapshot(workspace).history
    return next((Receipt(one, settled=answer(history, one.id)).as_json() for one in history.submissions[-1:]), None)


def _read(workspace: Workspace, entry: str | None) -> tuple[str, Design]:
    config = workspace.config
    if isinstance(config.task, CommandTask):
        if entry:
            raise InputError("This search runs a command, so it takes the whole working tree. Leave the path out.")
        return script_name(config.task), Design(working_tree(workspace), starting_params(config.space, {}))
    if not entry:
        raise InputError("Name a setting or a model file, as in `nightloop submit model.py`.")
    if len(designs := designs_named(workspace, entry)) > 1:
        raise InputError(f"{entry} is a group of {len(designs)} anchors. Name one; `nightloop anchors` lists them.")
    return designs[0]


def _forbidden(workspace: Workspace, search: Snapshot) -> str | None:
    if "seals" not in search.facts or not (search.running or search.history.counts[State.DONE]):
        return None  # the next run seals them as they are
    sealed = {name: Seal(*row) for name, row in workspace.store.table(search.facts["seals"]).items()}
    return breach(sealed, present_seals(workspace, sealed))


def _require_sound_edits(workspace: Workspace, code: Code, champion: Candidate | None) -> None:
    """Only files that we could parse before: the program's Python may be newer than ours."""
    store, earlier = workspace.store, champion.code if champion else first_code(snapshot(workspace).history)
    before = store.files(earlier) if earlier else {}
    for name, entry in store.files(code).items():
        if name.endswith(".py") and entry.kind != "link" and before.get(name, entry) != entry:
            try:
                essence(store.get(before[name].digest))
            except SyntaxError:
                continue
            checked_essence(store.get(entry.digest), Path(name))


def _try_out(workspace: Workspace, code: Code, candidate: Candidate, path: str) -> None:
    """One step and one prediction, on made-up tokens."""
    import torch

    from nightloop.training.guest import hosting
    from nightloop.training.hardware import Hardware
    from nightloop.training.job import ModelFile
    from nightloop.training.learner import ModelError

    task, budget = workspace.config.lm, workspace.config.budget
    file = ModelFile(workspace.store.model_source(code), budget.build)
    vocab_size = demands_of(workspace)["vocab_size"]
    windows = torch.randint(vocab_size, (2, task.context + 1))
    try:
        with (
            hosting(file, candidate.params, 0, vocab_size, Hardware.take(threads=1), workspace.graph) as guest,
            guest.deadline(budget.grace, "one step", "budget.grace"),
        ):
            guest.step(windows, task.output, rate=0.0)
            guest.logits(windows[:, :-1], task.output)
    except ModelError as error:
        raise InputError(f"{path}: {str(error).removesuffix('.')}.") from None
