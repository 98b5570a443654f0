"""Whose account a trial goes on: the tuner's, which is the search's own proposer, or that of those who submit."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import islice

from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Role, Trial

_TUNERS_ROLES = (Role.SCREEN, Role.VERDICT)
_ROLES = frozenset(Role)


def tuners_trials(history: History, latest: int) -> Iterator[Trial]:
    """The tuner's among so many of the latest trials, newest first: its candidates, their screens and their tests."""
    for trial in islice(reversed(history.trials.values()), latest):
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
