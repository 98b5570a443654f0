"""The end of a limited search, which is spent on testing its best guess.

The test begins as late as it safely can, so that the best guess is as good as it can be. How late that is depends on
the lead: a huge one is proven by the fewest pairs, and a narrow one gets the whole reserve.
"""

import math

from nightloop.runs.ledger.records import Candidate, Role, Verdict
from nightloop.search.proposal import Proposal, Situation, unused_seed
from nightloop.search.verdicts.bounds import BoundNoise
from nightloop.search.verdicts.champion import is_failing, measurement
from nightloop.search.verdicts.evidence import pairs_to_win
from nightloop.search.verdicts.noise import Noise, noise_of
from nightloop.search.verdicts.paired_test import (
    FEWEST_PAIRS,
    MOST_PAIRS,
    MOST_RESERVED,
    SHORTEST_TEST,
    begin_test,
    seeds_to_borrow,
    trials_for_pairs,
)
from nightloop.search.verdicts.screen import MARGIN, Lead, best_guess, screening_trial

SHORTEST_SEARCH = 10
"""A search of fewer trials sets none aside, as a test would leave it hardly a candidate to choose from."""
ROOM_TO_SCREEN = 16
"""With fewer trials left, the best guess goes straight to its test."""
ROOM_TO_SETTLE = 8
"""With fewer trials left, a candidate that noise may take across a constraint gives way to one that is safe."""
OVERWHELMING = 9.0
"""The effect for which the fewest pairs are enough. With a smaller one, a single odd score would undo their test."""
AFFORDS_A_PAIR = 50
"""A search of so many trials leaves room for one pair more than that."""
TRIALS_PER_SPARE = 30
"""For every so many trials that a search has, its test begins one sooner: it can the better afford to be safe."""
TRIALS_TO_LEND = 2
"""The champion runs its side of so many pairs first. That shows the noise, while the last candidates finish."""


def trials_left(situation: Situation) -> float:
    return situation.horizon - len(situation.history.trials)


def is_closing(situation: Situation) -> bool:
    """Whether the search is so near its end that its last test may have to begin."""
    return trials_left(situation) <= _reserve(situation.horizon)


def has_room_for_a_test(situation: Situation, challenger: Candidate, champion: Candidate) -> bool:
    return trials_left(situation) >= trials_for_pairs(situation.history, challenger, champion, FEWEST_PAIRS)


def awaits_results(situation: Situation) -> bool:
    """Whether the trials that are left are only just enough for a test, which a running trial may yet call for."""
    history = situation.history
    champion = history.champion()
    if history.objective.exact or (champion and history.repeats(champion.id)):
        return False
    if not is_closing(situation) or trials_left(situation) > SHORTEST_TEST or _closing_test(situation):
        return False
    return history.finished < len(history.trials)


def closing_trial(situation: Situation, champion: Candidate) -> Proposal | None:
    """The rerun that the end of the search calls for, or None if there is still time for a new candidate."""
    history = situation.history
    left = trials_left(situation)
    last_test = _closing_test(situation)
    noise = noise_of(history, champion.id)
    can_settle_a_doubt = left >= ROOM_TO_SETTLE
    # The best guess is tested however narrow its lead. A runner-up has to look as good as any other challenger.
    margin = MARGIN if last_test else 0
    guess = best_guess(situation, champion, noise, margin, safely_feasible=not can_settle_a_doubt)
    if guess is None or not has_room_for_a_test(situation, guess.candidate, champion):
        return _last_measurement(situation, champion)

    to_prove = trials_to_prove(situation, guess, champion, noise)
    if left > to_prove + situation.horizon // TRIALS_PER_SPARE:
        return None
    if last_test and last_test.ruling.crowns and left < to_prove:
        return _last_measurement(situation, champion)  # which is worth more than a test that is likely to be cut off

    challenger = guess.candidate
    if can_settle_a_doubt and BoundNoise(history).is_in_doubt(challenger):
        return screening_trial(history, challenger)
    if len(seeds_to_borrow(history, challenger, champion)) < TRIALS_TO_LEND and not is_failing(history, champion):
        return Proposal(champion, Role.MEASURE, seed=unused_seed(situation, champion.id, challenger.id))
    has_room_to_screen = left >= ROOM_TO_SCREEN or (last_test is not None and left > SHORTEST_TEST)
    if has_room_to_screen and not guess.is_screened(noise):
        return screening_trial(history, challenger)
    return begin_test(situation, challenger, champion)


def _last_measurement(situation: Situation, champion: Candidate) -> Proposal | None:
    """The champion's measurement, once it is too late for a new candidate to be found and tested."""
    if trials_left(situation) > FEWEST_PAIRS + 1:
        return None
    return measurement(situation.history, champion)


def _reserve(horizon: float) -> float:
    if horizon < SHORTEST_SEARCH:
        return -math.inf
    return min(MOST_RESERVED, max(horizon / 2, SHORTEST_TEST))


def _closing_test(situation: Situation) -> Verdict | None:
    """The latest verdict, if it came of a test in the closing."""
    if not situation.history.verdicts:
        return None
    verdict = situation.history.verdicts[-1]
    is_in_the_closing = situation.horizon - verdict.trials <= _reserve(situation.horizon)
    return verdict if verdict.seeds and is_in_the_closing else None


def trials_to_prove(situation: Situation, guess: Lead, champion: Candidate, noise: Noise) -> float:
    """How many trials the test would take if the lead is on the low side, and the noise on the high side."""
    history = situation.history
    if not noise.at_most or is_failing(history, champion):
        return math.inf
    effect = (guess.mean - guess.error) / math.hypot(noise.at_most, max(noise.at_most, guess.spread))
    pairs = math.ceil(min(pairs_to_win(effect, history.challengers_met + 1), MOST_PAIRS))
    fewest = FEWEST_PAIRS
    if effect < OVERWHELMING:
        fewest += 1
    if situation.horizon >= AFFORDS_A_PAIR:
        fewest += 1
    trials = trials_for_pairs(history, guess.candidate, champion, max(pairs, fewest))
    if BoundNoise(history).is_noisy:  # it may yet turn out infeasible, and then the runner-up needs its turn
        trials += ROOM_TO_SETTLE
    return trials
