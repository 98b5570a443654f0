"""The champion, as the verdicts see it."""

from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import FRESH_SEEDS, Candidate, Role, Trial
from nightloop.search.proposal import Proposal

RECENT_TRIALS = 6
"""How many of the champion's latest trials give its level. Older ones may have run on a faster or slower machine."""


def crowned_champion(history: History) -> Candidate | None:
    """The candidate that a verdict has made champion. Unlike in `History.champion`, the leader does not stand in."""
    verdict = history.champion_verdict
    if verdict is None:
        return None
    return history.candidates[verdict.challenger]


def telling_trials(history: History, candidate: Candidate) -> list[Trial]:
    """A candidate's trials that say something of it, or will: all but the spoiled and the pruned."""
    return [trial for trial in history.comparable_trials(candidate.id) if not (trial.spoiled or trial.pruned)]


def reference_trials(history: History, champion: Candidate) -> list[Trial]:
    """The champion's latest trials, running ones included, which give the level that a challenger meets."""
    return telling_trials(history, champion)[-RECENT_TRIALS:]


def is_failing(history: History, champion: Candidate) -> bool:
    """Whether one of the champion's latest trials failed. Any candidate that works may then beat it."""
    return any(trial.at_fault for trial in reference_trials(history, champion))


def measurement(history: History, champion: Candidate) -> Proposal | None:
    """A trial towards the champion's reported score, which leaves out the seeds that picked or promoted it."""
    fresh_trials = [trial for trial in history.fresh_champion_trials() if not trial.spoiled]
    if len(fresh_trials) >= FRESH_SEEDS or history.repeats(champion.id):
        return None
    return Proposal(champion, Role.MEASURE)
