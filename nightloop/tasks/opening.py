"""Opening a workspace's task for a run."""

import uuid
from dataclasses import replace

from nightloop.config.budget import Budget
from nightloop.config.constraints import names_to_try
from nightloop.config.objective import Objective
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.ledger import Ledger
from nightloop.runs.ledger.records import Ruling
from nightloop.runs.workspace import Workspace
from nightloop.tasks.base import Opening, ReadyTask, Report
from nightloop.tasks.fingerprint import fingerprint_of, has_another_final_budget, require_same_task
from nightloop.tasks.registry import task_of


def settled(workspace: Workspace, report: Report) -> Workspace:
    """Return the workspace with its final defaults. A plan that is to be run is made from this one."""
    return task_of(workspace).settled(report)


def open_task(workspace: Workspace, ledger: Ledger, report: Report, split: str = "validation") -> ReadyTask:
    """Check the task against the ledger, prepare it for trials, and record what their scores depend on."""
    metadata = ledger.metadata()
    history, _ = ledger.excerpt(top=1)
    recorded = require_same_task(workspace, history, metadata)
    _require_metrics_for_new_constraints(workspace, ledger, metadata.objective)

    task = task_of(workspace)
    opening = Opening(
        metadata=metadata,
        recorded=recorded,
        trial_count=history.counts.total(),
        split=split,
        report=report,
    )
    opened = task.open(opening)
    budget = workspace.config.budget
    if budget.is_ladder and budget.trial and not recorded:  # until a command has scored, that may be edited
        ledger.change_short_budget(before=metadata.fingerprint.get("budget.trial"), short=budget.trial)
    if has_another_final_budget(budget, metadata):
        _record_final_budget(budget, ledger, history)
    ledger.update_metadata(
        search_id=metadata.search_id or uuid.uuid4().hex,
        kind=workspace.config.task.kind,
        objective=workspace.config.objective,
        fingerprint=recorded | fingerprint_of(task) | opened.fingerprint,
        **opened.metadata,
    )
    return opened.task


def _record_final_budget(budget: Budget, ledger: Ledger, history: History) -> None:
    """Make the ledger rank at loop.yaml's final budget. What was found at another one stays, as another rung."""
    assert budget.final_rung
    void = None
    if history.open_verdict:
        reason = "the final budget changed before it was decided"
        void = replace(
            history.open_verdict, ruling=Ruling.FAILED, reason=reason, trials=history.counts.total(), void=True
        )
    ledger.change_final_budget(before=budget.short_rung, final=budget.final_rung, void=void)


def _require_metrics_for_new_constraints(workspace: Workspace, ledger: Ledger, before: Objective) -> None:
    """Raise InputError for a new constraint by which none of the search's scored trials could be judged."""
    new = [name for name in workspace.config.objective.required_metrics if name not in before.required_metrics]
    recorded = ledger.metric_names() if new else None
    for name in new:
        if recorded is not None and name not in recorded:
            cause = f"no trial of {workspace.config.name} has reported it: {names_to_try(name, recorded)}"
            advice = "Correct it, or start a new search with a new `name`."
            raise workspace.file.error(("task", "constraints", name), f"{cause}. {advice}")
