"""Whose account a trial goes on: the tuner's, which is the search's own proposer, or that of those who submit."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import islice

from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Role, Trial

_TUNERS_ROLES = (Role.SCREEN, Role.VERDICT)
_ROLES = frozenset(Role)


def weight(history: History, trial: Trial) -> float:
    """What a trial counts for where trials are shared out. On a ladder that is its share of the final budget."""
    if history.final_budget and trial.budget:
        return min(1, trial.budget / history.final_budget)
    return 1


def latest_trials(history: History, count: int) -> Iterator[Trial]:
    """So many of the latest trials, newest first. On a ladder they are as many as weigh so much together."""
    newest_first = reversed(history.trials.values())
    if history.final_budget is None:
        yield from islice(newest_first, count)
        return
    total = 0.0
    for trial in newest_first:
        if total >= count:
            return
        total += weight(history, trial)
        yield trial


def tuners_trials(history: History, latest: int) -> Iterator[Trial]:
    """The tuner's among so many of the latest trials, newest first: its candidates, their screens and their tests."""
    for trial in latest_trials(history, latest):
        is_new = trial.proposer not in _ROLES
        is_rerun = trial.proposer in _TUNERS_ROLES
        if is_new or (is_rerun and history.candidates[_challenger_of(history, trial)].proposer != Role.SUBMIT):
            yield trial


def _challenger_of(history: History, trial: Trial) -> str:
    """The candidate for whose sake a rerun ran."""
    if trial.proposer != Role.VERDICT:
        return trial.candidate
    # The first verdict to close after the trial was proposed. An open one is last, and has no count of trials yet.
    last = len(history.verdicts) - 1
    place = bisect_left(history.verdicts, trial.id, hi=last, key=lambda verdict: verdict.trials)
    return history.verdicts[place].challenger
