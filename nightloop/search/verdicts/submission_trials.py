"""The trials that get a submission its verdict.

Somebody is waiting for that verdict, so no budget limits these trials. A submission is first screened, on up to three
seeds. As soon as it is clearly ahead, it goes on to the same test as any challenger. As soon as it is not far enough
ahead to win one, `dismissals` rules on it.
"""

from dataclasses import replace

from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import FRESH_SEEDS, Candidate, Role, Submission
from nightloop.search import retries
from nightloop.search.proposal import Proposal, Situation, unused_name, unused_seed
from nightloop.search.verdicts import short_screen
from nightloop.search.verdicts.champion import crowned_champion, is_failing, reference_trials
from nightloop.search.verdicts.noise import Noise, noise_of
from nightloop.search.verdicts.paired_test import begin_test, continue_test
from nightloop.search.verdicts.screen import SCREEN_SEEDS, lead_of
from nightloop.search.verdicts.submissions import trials_for, waiting
from nightloop.search.verdicts.target import target_in_sight

CLEAR_LEAD = 2.0
"""A submission was not picked for its score, so a lead of so many standard errors ends its screen."""


def next_trial(situation: Situation, screening_rung: float | None = None) -> Proposal | None:
    """The trial that the waiting submissions need next, if any. On a ladder each first runs at `screening_rung`."""
    history = situation.history
    queue = waiting(history)
    if not queue:
        return None

    # Any open test is finished first. A new champion would change the parameters that the queue is judged at.
    if history.open_verdict:
        return continue_test(situation, history.open_verdict)

    champion = crowned_champion(history)
    if champion and trials_for(history, queue[0]):
        proposal = _screen(situation, queue[0], champion)
        if proposal:
            return proposal
    for submission in queue:
        if trials_for(history, submission):
            continue
        first = _first_trial(history, submission.candidate, champion)
        if screening_rung is None or champion is None:
            return first
        if short_screen.is_over(history, first.candidate, champion, screening_rung):
            return first
        if proposal := short_screen.next_trial(history, first.candidate, champion, screening_rung):
            return proposal
    return None


def has_more_to_confirm(situation: Situation) -> bool:
    """Whether a search that only judges submissions has anything to decide, now that none waits."""
    history = situation.history
    if waiting(history):
        return False
    has_been_challenged = history.challengers_met > 0 or history.promotions > 0
    is_outscored = history.leader() is not history.champion()
    return has_been_challenged or is_outscored or target_in_sight(history, situation.config.target)


def _first_trial(history: History, submitted: Candidate, champion: Candidate | None) -> Proposal:
    """The trial that enters a submission into the search."""
    candidate = history.candidates.get(submitted.id)
    if candidate is None:
        candidate = replace(submitted, name=unused_name(history, submitted.name))
    if champion and noise_of(history, champion.id).by_seed:
        return Proposal(candidate, Role.SUBMIT, seed=_seed_to_share(history, candidate, champion))
    return Proposal(candidate, Role.SUBMIT)


def _screen(situation: Situation, submission: Submission, champion: Candidate) -> Proposal | None:
    """The next trial of a submission's screen or, once it has passed that, the first trial of its test."""
    history = situation.history
    challenger = history.candidates[submission.candidate.id]
    trials = trials_for(history, submission)
    reference = reference_trials(history, champion)

    # The champion needs a few scores first, which show how much of a difference is noise.
    if len(reference) < FRESH_SEEDS and not history.repeats(champion.id):
        return Proposal(champion, Role.MEASURE, seed=_seed_to_share(history, champion, challenger))
    if not all(trial.state.finished for trial in trials + reference):
        return None
    if not reference:
        return Proposal(champion, Role.MEASURE)
    if trials[-1].spoiled and not retries.has_worked_since(history, trials[-1]):
        return retries.control(history)

    noise = noise_of(history, champion.id)
    if _is_screened(history, challenger, champion, noise):
        return begin_test(situation, challenger, champion)
    if not noise.by_seed or history.repeats(champion.id) or is_failing(history, champion):
        # On a seed of its own, which leaves the champion's for the test to borrow.
        return Proposal(challenger, Role.SCREEN, seed=unused_seed(situation, challenger.id, champion.id))
    shared_seed = _seed_to_share(history, challenger, champion)
    if shared_seed is None:  # the challenger has met all of the champion's seeds, so the champion goes ahead
        return Proposal(champion, Role.MEASURE, seed=unused_seed(situation, champion.id, challenger.id))
    return Proposal(challenger, Role.SCREEN, seed=shared_seed)


def _is_screened(history: History, challenger: Candidate, champion: Candidate, noise: Noise) -> bool:
    """Whether a submission that has not been dismissed has shown enough for a test."""
    scores = history.scores(challenger.id)
    if history.is_infeasible(challenger.id):
        return False  # it is so near the bound that more trials have to tell
    if history.repeats(champion.id):
        # While its scores are all equal it may turn out to repeat as well, and then needs no test.
        return len(set(scores)) > 1
    if is_failing(history, champion):
        return len(scores) > 1  # the champion may have no scores to compare with

    lead = lead_of(history, challenger, champion, noise)
    if lead is None or lead.by_seed != noise.by_seed:
        return False
    return lead.mean > CLEAR_LEAD * lead.error or lead.seeds >= SCREEN_SEEDS


def _seed_to_share(history: History, candidate: Candidate, opponent: Candidate) -> int | None:
    """The latest seed on which the opponent has a score, and which the candidate has not met.

    The latest is taken because a champion's earliest seeds picked it, and so flatter it.
    """
    met = {trial.seed for trial in history.trials_of(candidate.id)}
    for trial in reversed(history.comparable_trials(opponent.id)):
        if trial.sound and trial.seed not in met:
            return trial.seed
    return None
