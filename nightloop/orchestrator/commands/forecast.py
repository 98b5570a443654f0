"""When a search will reach its limits, for `nightloop enable` to say."""

from nightloop.config.loop_yaml import Config
from nightloop.orchestrator.workers.allocation import usable_cores
from nightloop.runs.views.read import SearchState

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
    pace = _measured_pace(config, search) or _planned_pace(config)
    if trials is not None and pace:
        estimates.append(trials * pace)
    return min(estimates, default=None)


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


def _planned_pace(config: Config) -> float | None:
    """The pace that the trials' budget implies. A deadline implies none, as a script may need far less."""
    if not config.budget.trial or config.task.traits.budget_is_deadline:
        return None
    workers = config.workers.count or max(1, usable_cores(timed=True) // config.workers.cpus)
    return config.budget.trial * SETUP_FACTOR / workers
