"""The rerun policy: when the next trial repeats a known candidate on a new seed, instead of trying a new candidate.

The best of many noisy scores is partly luck, so a candidate that looks better than the champion has to prove it. But a
rerun is a trial that finds nothing, so it is spent only where it can change who is champion in the end.
`rerun` takes the first of these steps that applies:

1. Carry on the test that is under way (`paired_test`). Only one runs at a time.
2. While every rerun has given the same score again, find out whether all would (`repeat_check`).
3. At the end of a limited search, test the best guess (`closing`).
4. Screen the best guess on a few more seeds (`screen`) and, if it still looks better, begin its test.
5. Measure the champion on seeds that had no part in making it champion.

Submissions do not wait for this policy: see `submission_trials`.
"""

from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import CONFIRMING, FRESH_SEEDS, Candidate
from nightloop.search.proposal import Proposal, Situation
from nightloop.search.verdicts.accounts import tuners_trials
from nightloop.search.verdicts.champion import crowned_champion, measurement, telling_trials
from nightloop.search.verdicts.closing import (
    SHORTEST_SEARCH,
    closing_trial,
    has_room_for_a_test,
    is_closing,
    trials_left,
)
from nightloop.search.verdicts.noise import noise_of
from nightloop.search.verdicts.paired_test import BORROWING_AGE, MOST_RESERVED, begin_test, continue_test
from nightloop.search.verdicts.repeat_check import may_repeat, repeat_check
from nightloop.search.verdicts.screen import HUGE_LEAD, MARGIN, SCREEN_SEEDS, best_guess, screening_trial
from nightloop.search.verdicts.submissions import has_senders
from nightloop.search.verdicts.target import target_in_sight

IDLE_MARGIN = MARGIN / 2
"""The margin when few challengers are still to come."""
RERUN_SHARE = 1 / 3
SHARE_WINDOW = 96
"""Reruns may have that share of the tuner's trials among so many of the latest, and one screen more."""
SETTLING_TRIALS = 6
"""A best guess that is younger than this is likely to be overtaken, so it waits."""
LONGEST_WAIT = 40
"""After so many trials without a verdict, a search that keeps improving has its best guess tested all the same."""
LAST_STRETCH = 100
"""In so many trials before the limit a huge lead waits for the closing test.

A champion crowned now would be too close behind the last best guess for that to prove itself.
"""
SHORT_SEARCH = 3 * MOST_RESERVED
"""A search of fewer trials leaves its screens to the closing too."""


def rerun(situation: Situation, idle: bool = False) -> Proposal | None:
    """The rerun that is due, or None if a proposer may have this turn.

    `idle` means that no proposer has anything to try, so that a rerun takes nothing from the search.
    """
    history = situation.history
    champion = crowned_champion(history)
    if champion is None or history.objective.exact:
        return None
    closing = is_closing(situation)
    if history.open_verdict:
        return continue_test(situation, history.open_verdict, hurry=closing)

    # A leader that only seems to be at the target must not take all trials, so this holds for the first reruns only.
    may_reach_target = history.reruns < MOST_RESERVED and target_in_sight(history, situation.config.target)
    is_urgent = idle or may_reach_target
    if situation.horizon < SHORTEST_SEARCH and not is_urgent:
        return None
    if may_repeat(history, champion):
        return repeat_check(history, champion, hurry=is_urgent or closing)
    if is_urgent:
        return _without_delay(situation, champion)
    if closing:
        return closing_trial(situation, champion)
    return _on_the_way(situation, champion)


def _without_delay(situation: Situation, champion: Candidate) -> Proposal | None:
    """The next rerun of a search that has nothing better to do."""
    history = situation.history
    if _reruns_over_share(history) < MOST_RESERVED:
        noise = noise_of(history, champion.id)
        guess = best_guess(situation, champion, noise, IDLE_MARGIN if noise.is_known else 0)
        if guess and has_room_for_a_test(situation, guess.candidate, champion):
            if guess.is_screened(noise) or is_closing(situation):
                return begin_test(situation, guess.candidate, champion)
            return screening_trial(history, guess.candidate)
    return _measurement_if_due(situation, champion)


def _on_the_way(situation: Situation, champion: Candidate) -> Proposal | None:
    """The next rerun of a search that has new candidates to try, and is not at its end."""
    history = situation.history
    # Submissions are built on the champion, so their senders cannot wait for the closing.
    waits_for_closing = trials_left(situation) < LAST_STRETCH and not has_senders(situation)
    if (waits_for_closing and situation.horizon < SHORT_SEARCH) or _reruns_over_share(history) >= SCREEN_SEEDS:
        return None

    noise = noise_of(history, champion.id)
    guess = best_guess(situation, champion, noise, MARGIN if noise.is_known else 0)
    if guess is None:
        return None if waits_for_closing else _measurement_if_due(situation, champion)
    if _is_improving_fast(history, guess.candidate) and not has_senders(situation):
        return None
    if len(telling_trials(history, champion)) < FRESH_SEEDS and not guess.is_huge(noise):
        return measurement(history, champion)  # which shows the noise, and so whether the lead needs a screen
    if not guess.is_screened(noise):
        return screening_trial(history, guess.candidate)
    seems_huge = guess.mean > HUGE_LEAD * max(noise.deviation, guess.spread)
    if waits_for_closing and seems_huge:
        # Even a huge lead may be the luck of a very noisy candidate, which must not keep all others from a screen.
        has_lasted = guess.seeds == 1 and _age(history, guess.candidate) >= 2 * SETTLING_TRIALS
        return screening_trial(history, guess.candidate) if has_lasted else None
    return begin_test(situation, guess.candidate, champion)


def _reruns_over_share(history: History) -> float:
    """By how many trials the tuner's latest reruns exceed their share."""
    trials = list(tuners_trials(history, SHARE_WINDOW))
    reruns = [trial for trial in trials if trial.proposer in CONFIRMING]
    return len(reruns) - RERUN_SHARE * len(trials)


def _age(history: History, candidate: Candidate) -> int:
    """How many trials have been proposed since the candidate's first."""
    return len(history.trials) - history.trials_of(candidate.id)[0].id


def _is_improving_fast(history: History, guess: Candidate) -> bool:
    since_last_verdict = len(history.trials) - history.verdicts[-1].trials
    return _age(history, guess) < SETTLING_TRIALS and since_last_verdict < LONGEST_WAIT


def _measurement_if_due(situation: Situation, champion: Candidate) -> Proposal | None:
    """A measurement decides nothing, so while an agent is at work it waits to see whether the champion lasts."""
    history = situation.history
    assert history.champion_verdict
    is_young = len(history.trials) - history.champion_verdict.trials < BORROWING_AGE
    is_needed = is_closing(situation) or target_in_sight(history, situation.config.target)
    if has_senders(situation) and is_young and not is_needed:
        return None
    return measurement(history, champion)
