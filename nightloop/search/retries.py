"""Further tries for a candidate whose trials the machine has all spoiled, by losing or starving them.

A spoiled trial says nothing of its candidate, so the candidate runs again on another seed. But the candidate may be
what breaks the machine. So between two tries some other trial has to get through, if need be a *control* trial of the
champion. If none does, the night is bad, which counts against nobody. If one does, the candidate gets a *strike*.
"""

from collections.abc import Sequence
from itertools import islice

from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import ENGINE_DIED, Candidate, Role, Trial
from nightloop.search.proposal import Proposal, Situation

STRIKES = 2
"""A candidate is given up once it has been spoiled this often on a machine that went on to run something else."""
STARVED_IN_A_ROW = 4
"""After so many starved trials, the machine is too busy for another try to be worth making in this run."""


def next_trial(situation: Situation, idle: bool = False) -> Proposal | None:
    """Another try for the spoiled candidate that has waited longest, or the control trial that has to come first.

    `idle` means that the search has nothing else to run that would show whether the machine works.
    """
    history = situation.history
    for last_try in sorted(history.spoiled.values(), key=lambda trial: trial.id):
        candidate = history.candidates[last_try.candidate]
        tries = history.comparable_trials(candidate.id)
        if given_up(history, tries) or _is_withdrawn(situation, candidate):
            continue
        if has_worked_since(history, last_try):
            return Proposal(candidate, Role.RETRY)
        if is_too_busy(situation):
            continue

        # Nothing has shown yet that the machine works.
        has_leader = history.leader() is not None
        nothing_ran_since = last_try.id == len(history.trials)
        if nothing_ran_since and not idle and (has_leader or len(tries) > 1):
            return None  # the search's next trial will show it as well as a control would, and is not wasted
        if has_leader:
            return control(history)
        return Proposal(candidate, Role.RETRY)  # no candidate is known to work, so none can be the control
    return None


def control(history: History) -> Proposal | None:
    """A trial of the champion, which shows whether the machine works. None is needed while any trial is in flight."""
    champion = history.champion() or history.leader()  # an infeasible candidate shows it as well
    if champion is None or history.finished < len(history.trials):
        return None
    return Proposal(champion, Role.CONTROL)


def is_too_busy(situation: Situation) -> bool:
    """Whether the latest trials of this run were all starved."""
    history = situation.history
    if history.finished - situation.resumed_at < STARVED_IN_A_ROW:
        return False
    newest_first = (trial for trial in reversed(history.trials.values()) if trial.state.finished)
    return all(trial.starved for trial in islice(newest_first, STARVED_IN_A_ROW))


def has_worked_since(history: History, trial: Trial, before: Trial | None = None) -> bool:
    """Whether the machine has run a later trial to an end of its own, earlier than `before`."""
    end = before.id if before else len(history.trials) + 1
    later_trials = (history.trials[number] for number in range(trial.id + 1, end))
    return any(later.state.finished and not later.spoiled for later in later_trials)


def given_up(history: History, trials: Sequence[Trial]) -> bool:
    """Whether the latest of one candidate's trials were spoiled so often that the candidate is the likely cause."""
    strikes = 0
    next_try = None
    for trial in reversed(trials):
        if not trial.spoiled:
            break
        if (trial.reason or "").startswith(ENGINE_DIED):
            return True  # one more crash would cost every other trial in flight too
        if has_worked_since(history, trial, before=next_try):
            strikes += 1
        next_try = trial
    return strikes >= STRIKES


def _is_withdrawn(situation: Situation, candidate: Candidate) -> bool:
    """Whether the candidate stems from a start candidate that is one no more, such as code that was mended since."""
    origin = situation.history.lineage(candidate)[0]
    return origin.proposer == Role.START and origin.id not in situation.start_ids
