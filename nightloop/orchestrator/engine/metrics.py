"""The checks on a trial's metrics, the same for every kind of task."""

import math
from dataclasses import replace

from nightloop.config.constraints import LONGEST_METRIC_NAME, MOST_METRICS, names_to_try
from nightloop.config.objective import Objective
from nightloop.runs.ledger.records import State
from nightloop.training.job import Outcome


def with_checked_metrics(outcome: Outcome, objective: Objective) -> Outcome:
    """The outcome with only the metrics that can be recorded. It fails if a constraint's metric is not among them.

    That is treated as a missing score is, so a search whose constraint is misspelt stops and can be mended.
    """
    required = objective.required_metrics
    names = [
        name for name, value in outcome.metrics.items() if math.isfinite(value) and len(name) <= LONGEST_METRIC_NAME
    ]
    names.sort(key=lambda name: name not in required)
    metrics = {name: float(outcome.metrics[name]) for name in names[:MOST_METRICS]}
    outcome = replace(outcome, metrics=metrics)

    missing = [name for name in required if name not in metrics]
    if outcome.score is None or not missing:
        return outcome
    reason = f"task.constraints bounds `{missing[0]}`, but it reported no one finite number under that name"
    return replace(outcome, state=State.FAILED, score=None, reason=f"{reason}: {names_to_try(missing[0], metrics)}")
