"""When a search will reach its limits, and what a ladder affords within them."""

import math
from statistics import fmean

from nightloop.config.loop_yaml import Config
from nightloop.orchestrator.engine.pacing import SPARE_SECONDS, Limits
from nightloop.orchestrator.workers.allocation import usable_cores
from nightloop.runs.ledger.costs import Cost, measured_cost
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.metadata import Metadata
from nightloop.runs.views.read import SearchState
from nightloop.search.ladder.plan import Plan
from nightloop.units import format_duration

SETUP_FACTOR = 1.15
"""A trial takes about this many times its budget, with building and scoring."""
PACED_TRIALS = 50
"""The pace is that of so many of the latest trials."""


def trials_left(config: Config, search: SearchState) -> int | None:
    if not config.budget.trials:
        return None
    return max(0, config.budget.trials - search.history.finished)


def expected_seconds_left(config: Config, search: SearchState) -> float | None:
    """Estimate the time until the first limit is reached. It is None if no limit can be put in terms of time."""
    estimates = []
    if config.budget.total:
        estimates.append(max(0, config.budget.total - search.metadata.elapsed))
    trials = trials_left(config, search)
    pace = _measured_pace(config, search) or _planned_pace(config, search)
    if trials is not None and pace:
        estimates.append(trials * pace)
    return min(estimates, default=None)


def describe_ladder(
    config: Config,
    history: History,
    metadata: Metadata,
    limits: Limits | None = None,
    tokens_per_second: float | None = None,
) -> str:
    """Say what a ladder's limits afford. By default they are loop.yaml's.

    `tokens_per_second` is a guess of the speed, for as long as no trial has shown it.
    """
    final = config.budget.final_rung
    assert final
    limits = limits or Limits.of(config.budget)
    cost = _expected_cost(config, history, tokens_per_second)
    seconds_left = max(0.0, limits.seconds - metadata.elapsed)
    has_a_final_score = final in history.rungs and history.at(final).leader() is not None
    if cost.seconds_for(final) + SPARE_SECONDS > seconds_left and not has_a_final_score:
        return (
            f"No trial at the final budget of {config.budget.describe(final)} fits the "
            f"{format_duration(int(seconds_left))} that are left. Only shorter ones run, and they make no champion."
        )
    return _plan(config, history, metadata, limits, cost).describe()


def _plan(config: Config, history: History, metadata: Metadata, limits: Limits, cost: Cost) -> Plan:
    workers = _workers(config, metadata)
    return Plan(
        budget=config.budget,
        seconds=limits.seconds * workers,
        trials=limits.trials,
        workers=workers,
        cost=cost.seconds_for if math.isfinite(limits.seconds) else float,  # as the ladder itself counts
        in_use=history.rungs,
    )


def _expected_cost(config: Config, history: History, tokens_per_second: float | None) -> Cost:
    """The cost that trials have shown, or else a guess."""
    budget = config.budget
    cost = measured_cost(history, budget.is_timed)
    if cost.overhead_seconds and cost.seconds_per_unit:
        return cost
    seconds_per_unit = cost.seconds_per_unit or 1 / (tokens_per_second or config.defaults.tokens_per_second)
    short_seconds = seconds_per_unit * (budget.short_rung or 0)
    return Cost(overhead_seconds=(SETUP_FACTOR - 1) * short_seconds, seconds_per_unit=seconds_per_unit)


def _workers(config: Config, metadata: Metadata) -> int:
    """How many workers the search last had, or else would get on this machine's cores."""
    return metadata.workers or config.workers.count or max(1, usable_cores(timed=True) // config.workers.cpus)


def _measured_pace(config: Config, search: SearchState) -> float | None:
    """The seconds from one trial's end to the next one's, if any trial has run."""
    trials = search.history.trials.values()
    spans = [(trial.started, trial.ended) for trial in trials if trial.started and trial.ended]
    if not spans:
        return None
    if config.loop.agent and search.history.submissions:  # the workers also wait while the agent thinks
        return search.metadata.elapsed / len(spans)
    latest = spans[-PACED_TRIALS:]
    return _covered_seconds(latest) / len(latest)


def _covered_seconds(spans: list[tuple[float, float]]) -> float:
    """For how long at least one of the spans was open. So it takes in how many workers there are, and no pause."""
    seconds = 0.0
    covered_until = 0.0
    for start, end in sorted(spans):
        seconds += max(0, end - max(start, covered_until))
        covered_until = max(covered_until, end)
    return seconds


def _planned_pace(config: Config, search: SearchState) -> float | None:
    """The pace that the trials' budget implies. A deadline implies none, as a script may need far less."""
    if not config.budget.trial or config.task.traits.budget_is_deadline:
        return None
    seconds = config.budget.trial
    if config.budget.is_ladder and config.budget.trials:
        cost = measured_cost(search.history, is_timed=True)
        counts = _plan(config, search.history, search.metadata, Limits.of(config.budget), cost).expected_trials()
        seconds = fmean(list(counts), weights=list(counts.values()))
    return seconds * SETUP_FACTOR / _workers(config, search.metadata)
