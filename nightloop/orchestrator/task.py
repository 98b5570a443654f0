"""Making a task ready: its corpus, and the check that a resume compares like with like."""

import uuid
from dataclasses import dataclass, replace
from typing import Any

from nightloop.errors import InputError
from nightloop.orchestrator.machine import Seat
from nightloop.runs.config import Task
from nightloop.runs.ledger import Ledger
from nightloop.runs.records import Candidate
from nightloop.runs.workspace import Workspace
from nightloop.training.data.baselines import count_baselines
from nightloop.training.data.corpus import Corpus, Protocol
from nightloop.training.data.prepare import Report, prepare
from nightloop.training.data.sources import find_sources, is_named
from nightloop.training.job import Job, TrialBudget


@dataclass(frozen=True)
class ReadyTask:
    corpus: Corpus
    protocol: Protocol
    budget: TrialBudget
    split: str = "validation"

    def job(self, candidate: Candidate, seed: int, seat: Seat, may_rerun: bool) -> Job:
        shared = (self.corpus.folder, self.protocol, self.budget, seat.memory, self.split, seat.cpu_share)
        return Job(candidate.setting, candidate.params, seed, *shared, may_rerun)


def protocol_of(task: Task) -> Protocol:
    return Protocol(task.prefix, task.output, task.score_tokens)


def prepare_task(workspace: Workspace, report: Report, kept: Corpus | None = None) -> ReadyTask:
    task, budget = workspace.config.task, workspace.config.budget
    protocol = protocol_of(task)
    workspace.create_storage()
    try:
        if kept is None:
            sources = find_sources(task.data, workspace.root, workspace.storage, workspace.downloads, report)
            kept = prepare(sources, task.vocab_size, task.text_field, workspace.corpora, report)
        kept.require_room_for(protocol)
    except InputError as error:
        raise workspace.file.error(("task", "data"), str(error)) from None
    return ReadyTask(kept, protocol, TrialBudget(budget.seconds, budget.tokens))


def open_task(workspace: Workspace, ledger: Ledger, report: Report, split: str = "validation") -> ReadyTask:
    """The first run records what its scores depend on, and every later one must agree with that."""
    facts, config = ledger.facts(), workspace.config
    fingerprint: dict[str, Any] = {
        "task.vocab_size": config.task.vocab_size,
        "task.prefix": config.task.prefix,
        "task.output": config.task.output,
        "task.score_tokens": config.task.score_tokens,
        "budget.tokens": config.budget.tokens,
        "budget.trial": config.budget.seconds,
    }
    # Until a trial is on record there is nothing to be unlike.
    recorded = facts["fingerprint"] if ledger.has_trials() else {}
    _require_same(workspace, recorded, fingerprint)
    # The standard library changes with Python, so a search on it keeps to its own tokenised copy.
    keep = recorded and facts["data"] == config.task.data and all(map(is_named, config.task.data))
    folder = workspace.corpora / facts.get("corpus", "")
    task = prepare_task(workspace, report, Corpus(folder) if keep and folder.exists() else None)
    _require_same(workspace, recorded, {"task.data": task.corpus.id})

    news: dict[str, Any] = {"data": config.task.data, "corpus": task.corpus.folder.name}
    if not recorded:
        report("Counting the baselines")
        news["baselines"] = count_baselines(task.corpus, task.protocol, split)
        news["fingerprint"] = fingerprint | {"task.data": task.corpus.id}
        news["search_id"] = uuid.uuid4().hex
    ledger.note(news)
    return replace(task, split=split)


def _require_same(workspace: Workspace, recorded: dict[str, Any], present: dict[str, Any]) -> None:
    for key, value in present.items():
        if recorded and recorded[key] != value:
            was, now = ("unset" if v is None else v for v in (recorded[key], value))
            change = "the text has changed" if key == "task.data" else f"was {was}, and is now {now}"
            raise workspace.file.error(
                tuple(key.split(".")),
                f"{change}, so new scores could not be compared with those of {workspace.config.name}. "
                "Put it back, or start a new search with a new `name`.",
            )
