"""Which trial runs next.

`propose` takes the first of these that has a trial to offer:

1. what every strategy requires: the start candidates, and the leaders again after a change of hardware or inputs;
2. whatever a waiting submission needs, unless it is the turn of a tuner that pays (`sharing`);
3. another try for a candidate whose trials the machine spoiled (`retries`);
4. a rerun that confirms a challenger or the champion, if it can change the answer (`verdicts.reruns`);
5. other parameters for a submitted idea (`near_misses`);
6. a new candidate, from the proposer that `search.strategy` names (`proposers.registry`), unless that rests;
7. with nothing new left to try, the reruns and retries that were not worth a turn before.

A search with a ladder of budgets has an order of its own, in `ladder.policy`.
"""

from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Role
from nightloop.search import retries
from nightloop.search.ladder import opening, policy
from nightloop.search.near_misses import retuning_trial
from nightloop.search.proposal import Proposal, Situation, proposal_of
from nightloop.search.proposers.registry import PROPOSERS
from nightloop.search.sharing import is_tuners_turn, tuner_pays, tuner_rests
from nightloop.search.verdicts import submission_trials
from nightloop.search.verdicts.closing import awaits_results
from nightloop.search.verdicts.reruns import rerun
from nightloop.search.verdicts.submissions import waiting

CARRIED_OVER = 3
"""After a move to other hardware or a change of inputs, the champion and this many leaders run again at once."""


def propose(situation: Situation) -> Proposal | None:
    """The search's next trial, or None if there is none until another trial finishes."""
    if situation.config.budget.is_ladder:
        return policy.propose(situation)
    return (
        _required(situation)
        or _ahead_of_the_queue(situation)
        or _for_the_queue(situation)
        or retries.next_trial(situation)
        or _confirm_or_explore(situation)
        or retries.next_trial(situation, idle=True)
    )


def for_submissions(situation: Situation) -> Proposal | None:
    """The next trial of a run that only judges the waiting submissions. They need a champion to be judged against."""
    if situation.config.budget.is_ladder:
        return policy.for_submissions(situation)
    proposal = _required(situation) or _for_the_queue(situation)
    if proposal is None and situation.history.champion_verdict is None:
        return retries.next_trial(situation, idle=True)
    return proposal


def starts_done(situation: Situation) -> bool:
    """Whether every start candidate has had its chance."""
    if situation.config.budget.is_ladder:
        return opening.may_crown(situation)
    history = situation.history
    for start_id in situation.start_ids:
        trials = history.trials_of(start_id)
        has_result = any(trial.sound or trial.at_fault for trial in trials)
        if not (has_result or retries.given_up(history, trials)):
            return False
    return True


def _required(situation: Situation) -> Proposal | None:
    """The next of the trials that run under any strategy."""
    return _start(situation) or _carry_over(situation.history, leaders=CARRIED_OVER)


def _ahead_of_the_queue(situation: Situation) -> Proposal | None:
    """The tuner's trial, if it is owed one while submissions wait, and has something worth the turn."""
    proposer = PROPOSERS.get(situation.config.search.strategy)
    if proposer is None or not waiting(situation.history) or not is_tuners_turn(situation):
        return None
    proposal = rerun(situation)
    if proposal is None and tuner_pays(situation):
        return proposer(situation)
    return proposal


def _for_the_queue(situation: Situation) -> Proposal | None:
    """The next trial that a waiting submission needs."""
    history = situation.history
    # A submission waits for the first champion, or it could be crowned on one seed.
    if history.champion_verdict or starts_done(situation):
        return submission_trials.next_trial(situation)
    return None


def _confirm_or_explore(situation: Situation) -> Proposal | None:
    """A rerun if one is due, and otherwise the proposer's new candidate."""
    history = situation.history
    proposer = PROPOSERS.get(situation.config.search.strategy)
    if proposer is None:
        return _confirm_only(situation)
    has_queue = bool(waiting(history))  # no other verdict may hold up a submission's out of turn
    proposal = None if has_queue else rerun(situation)
    proposal = proposal or retuning_trial(situation)
    if proposal or tuner_rests(situation) or awaits_results(situation):
        return proposal
    if has_queue:
        return proposer(situation)
    return proposer(situation) or _carry_over(history, leaders=None) or rerun(situation, idle=True)


def _confirm_only(situation: Situation) -> Proposal | None:
    """The next rerun under the strategy `none`, where nothing is rerun until there is something to decide."""
    if submission_trials.has_more_to_confirm(situation):
        return rerun(situation, idle=True)
    return None


def _start(situation: Situation) -> Proposal | None:
    """A trial for the first start candidate that needs one."""
    history = situation.history
    for name, design in situation.starts:
        if design.id not in history.candidates:
            return proposal_of(situation, design, Role.START, name)
        # If the conditions changed before there was a champion, every start candidate competes under the new ones.
        if history.champion_verdict is None and not history.comparable_trials(design.id):
            return Proposal(history.candidates[design.id], Role.MOVED)
    return None


def _carry_over(history: History, leaders: int | None) -> Proposal | None:
    """A trial under the present conditions for the champion, or else for a leader under earlier ones.

    `leaders` says how many of those are run again. None means all.
    """
    earlier_leaders = history.ranked(comparable=False, top=leaders)
    if not earlier_leaders:
        return None
    for candidate in (history.champion(), *earlier_leaders):
        if candidate and not history.comparable_trials(candidate.id):
            return Proposal(candidate, Role.MOVED)
    return None
