"""Whose turn it is."""

from nightloop.runs.history import History
from nightloop.search import auto, submissions
from nightloop.search.chains import walk
from nightloop.search.confirm import rerun, target_in_sight
from nightloop.search.proposal import Proposal, Proposer, Situation, proposal_of
from nightloop.search.sweep import at_random, on_grid
from nightloop.search.tpe import tune

PROPOSERS: dict[str, Proposer] = {
    "auto": auto.propose,
    "mcmc": walk,
    "optuna": tune,
    "random": at_random,
    "grid": on_grid,
}
CARRIED_OVER = 3
"""After a move to other hardware, the champion and this many leaders run again."""


def propose(situation: Situation) -> Proposal | None:
    if proposal := owed(situation):
        return proposal
    proposer = PROPOSERS.get(situation.config.search.strategy)
    if submissions.waiting(situation.history):  # no other verdict may hold theirs up
        return proposer(situation) if proposer else None
    if proposer:
        return rerun(situation) or proposer(situation) or rerun(situation, idle=True)
    # Under `none` nothing is rerun until there is something to decide.
    history = situation.history
    contested = history.tests or history.promotions or history.leader() is not history.champion()
    return rerun(situation, idle=True) if contested or target_in_sight(situation) else None


def owed(situation: Situation) -> Proposal | None:
    """What runs under any strategy. A submission waits for the first champion, or it could be crowned on one seed."""
    if proposal := _start(situation) or _carry_over(situation.history):
        return proposal
    return submissions.next_trial(situation) if situation.history.title or starts_done(situation) else None


def starts_done(situation: Situation) -> bool:
    trials = [situation.history.trials_of(design.id) for _, design in situation.starts]
    return all(own and own[0].state.finished for own in trials)


def _start(situation: Situation) -> Proposal | None:
    for name, design in situation.starts:
        if design.id not in situation.history.candidates:
            return proposal_of(situation, design, "start", name)
    return None


def _carry_over(history: History) -> Proposal | None:
    if leaders := history.ranked(alike=False, top=CARRIED_OVER):
        for candidate in (history.champion(), *leaders):
            if candidate and not history.alike(candidate.id):
                return Proposal(candidate, "moved")
    return None
