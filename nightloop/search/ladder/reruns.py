"""When a ladder reruns a candidate. Every screen, test and measurement is at the final budget, where a trial is dear.

The tests themselves are those of any search. Only their timing differs: it goes by shares of time, and not by counts.
"""

from dataclasses import replace

from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import FRESH_SEEDS, Candidate, Role
from nightloop.search.ladder.night import Night
from nightloop.search.proposal import Proposal, Situation, unused_seed
from nightloop.search.verdicts.champion import crowned_champion, is_failing, measurement, telling_trials
from nightloop.search.verdicts.closing import TRIALS_TO_LEND, trials_to_prove
from nightloop.search.verdicts.noise import noise_of
from nightloop.search.verdicts.paired_test import (
    FEWEST_PAIRS,
    begin_test,
    continue_test,
    seeds_to_borrow,
    trials_for_pairs,
)
from nightloop.search.verdicts.repeat_check import may_repeat, repeat_check
from nightloop.search.verdicts.screen import MARGIN, best_guess, screening_trial
from nightloop.search.verdicts.submissions import has_senders
from nightloop.search.verdicts.target import target_in_sight

RERUN_SHARE = 0.2
"""Before the closing, no screen or test begins while reruns have had more of the latest time."""
WIDE_MARGIN = 1.2
"""Before the closing, a challenger has to lead by so much more than in a search without a ladder."""
LAST_STRETCH = 3
"""Within so many reserves of the limit, a challenger waits for the closing."""


def short_repeat_check(situation: Situation, night: Night) -> Proposal | None:
    """A short rerun that shows whether a script gives the same score on every seed."""
    history = situation.history
    shortest = history.at(night.short)
    start = next((key for key in situation.start_ids if shortest.loss(key) is not None), None)
    if start is None or history.objective.exact or not night.holds_tests:
        return None
    if not may_repeat(shortest, history.candidates[start]):
        return None
    proposal = repeat_check(shortest, history.candidates[start], hurry=False)
    return replace(proposal, budget=night.short) if proposal else None


def rerun(situation: Situation, night: Night, idle: bool = False) -> Proposal | None:
    """The rerun that is due. `idle` means that there is nothing else to try."""
    history = situation.history
    champion = crowned_champion(history)
    if champion is None or history.objective.exact or not night.fits(night.final):
        return None
    if history.open_verdict:
        return continue_test(situation, history.open_verdict, hurry=night.is_closing)
    if night.is_closing:
        return _closing_trial(situation, night, champion)
    if idle or (target_in_sight(history, situation.config.target) and night.rerun_share < 2 * RERUN_SHARE):
        return _screen_or_test(situation, night, champion, margin=MARGIN / 2)
    if night.rerun_share > RERUN_SHARE:
        return None
    if night.finals_left() < LAST_STRETCH * night.reserve and not has_senders(situation):
        # A start candidate is likely to be replaced, so only a champion that has won a test is worth measuring yet.
        return measurement(history, champion) if history.promotions else None
    return _screen_or_test(situation, night, champion, margin=WIDE_MARGIN)


def _screen_or_test(situation: Situation, night: Night, champion: Candidate, margin: float) -> Proposal | None:
    history = situation.history
    noise = noise_of(history, champion.id)
    guess = best_guess(situation, champion, noise, margin)
    if guess is None or not _has_room_for_a_test(history, night, guess.candidate, champion):
        return measurement(history, champion)
    if len(telling_trials(history, champion)) < FRESH_SEEDS and not guess.is_huge(noise):
        return measurement(history, champion)  # which shows the noise, and so whether the lead needs a screen
    if not guess.is_screened(noise):
        return screening_trial(history, guess.candidate)
    return begin_test(situation, guess.candidate, champion)


def _closing_trial(situation: Situation, night: Night, champion: Candidate) -> Proposal | None:
    """The rerun that the end of the night calls for, or None if there is time for one more candidate to climb."""
    history = situation.history
    noise = noise_of(history, champion.id)
    has_tested = any(trial.proposer == Role.VERDICT for trial in night.latest[: night.reserve])
    guess = best_guess(situation, champion, noise, MARGIN if has_tested else 0, safely_feasible=True)
    if guess is None or not _has_room_for_a_test(history, night, guess.candidate, champion):
        return measurement(history, champion)

    challenger = guess.candidate
    if len(seeds_to_borrow(history, challenger, champion)) < TRIALS_TO_LEND and not is_failing(history, champion):
        return Proposal(champion, Role.MEASURE, seed=unused_seed(situation, champion.id, challenger.id))
    to_prove = trials_to_prove(situation, guess, champion, noise)
    if night.finals_left(after=[night.final]) >= to_prove + FRESH_SEEDS:
        return None
    if has_tested and history.challengers_met == 0 and night.finals_left() < to_prove:
        return measurement(history, champion)  # which is worth more than a test that is likely to be cut off
    return begin_test(situation, challenger, champion)


def _has_room_for_a_test(history: History, night: Night, challenger: Candidate, champion: Candidate) -> bool:
    return night.finals_left() >= trials_for_pairs(history, challenger, champion, FEWEST_PAIRS)
