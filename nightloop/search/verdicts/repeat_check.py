"""Finding out whether a script gives the same score on every seed, which would make all further reruns needless.

That takes one rerun of the champion and one of a challenger: the champion alone may be at chance on every seed. A
coarse score, such as the accuracy on a few examples, can repeat by luck. It shows itself by ties between different
candidates, and the champion is then rerun more often.
"""

import math
from collections import Counter

from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Candidate, Role
from nightloop.search.proposal import Proposal
from nightloop.search.verdicts.bounds import BoundNoise
from nightloop.search.verdicts.champion import telling_trials
from nightloop.search.verdicts.noise import LOOK_BACK
from nightloop.search.verdicts.screen import best_untested

CANDIDATES_TO_COMPARE = 8
"""The check waits for so many candidates, whose ties show how coarse the score is."""
LUCKY_REPEATS = 0.005
"""The chance that it accepts that all the reruns gave their scores again by luck."""
MOST_CHAMPION_RERUNS = 4


def may_repeat(history: History, champion: Candidate) -> bool:
    """Whether no rerun of the champion, or of the best candidate beside it, has yet given another result."""
    if not history.traits.may_ignore_seed or not _has_one_score(history, champion):
        return False
    challenger = _best_if_ahead(history, champion)
    return challenger is None or _has_one_score(history, challenger)


def repeat_check(history: History, champion: Candidate, hurry: bool) -> Proposal | None:
    """The next rerun of a search whose scores may repeat, if one is due. In a `hurry` none is put off."""
    champion_trials = telling_trials(history, champion)
    if not all(trial.state.finished for trial in champion_trials):
        return None
    if len(champion_trials) == 1 and not history.repeats(champion.id):
        return Proposal(champion, Role.MEASURE)

    challenger = _best_if_ahead(history, champion)
    if challenger is None:
        is_wanted = hurry and not history.repeats(champion.id)
        return Proposal(champion, Role.MEASURE) if is_wanted else None
    if not telling_trials(history, challenger)[-1].state.finished:
        return None
    if history.repeats(challenger.id) and history.repeats(champion.id):
        return _settle_a_bound(history, challenger)

    if history.seed_use(champion.id).reaches:
        if len(history.ranked(top=CANDIDATES_TO_COMPARE)) < CANDIDATES_TO_COMPARE and not hurry:
            return None
        is_doubtful = len(champion_trials) - 1 < _champion_reruns_needed(history)
        if history.promotions == 0 and is_doubtful:
            return Proposal(champion, Role.MEASURE)
    if history.repeats(challenger.id):
        return Proposal(champion, Role.MEASURE)
    return Proposal(challenger, Role.SCREEN)


def _settle_a_bound(history: History, challenger: Candidate) -> Proposal | None:
    """A rerun of a challenger whose score is proven, if a noisy metric may yet make it infeasible."""
    if BoundNoise(history).is_in_doubt(challenger):
        return Proposal(challenger, Role.SCREEN)
    return None


def _best_if_ahead(history: History, champion: Candidate) -> Candidate | None:
    best = best_untested(history, champion)
    if best is None:
        return None
    best_loss = history.loss(best.id)
    champion_loss = history.loss(champion.id)
    if best_loss is None or champion_loss is None or best_loss >= champion_loss:
        return None
    return best


def _has_one_score(history: History, candidate: Candidate) -> bool:
    return not history.has_failed(candidate.id) and len(set(history.scores(candidate.id))) == 1


def _champion_reruns_needed(history: History) -> int:
    """How many reruns of the champion, with one of the challenger, are too many to all tie by luck.

    If the candidates differ by noise alone, which is when luck could win, reruns tie as often as candidates do.
    """
    scores = [history.scores(candidate.id)[0] for candidate in history.ranked(top=LOOK_BACK)]
    ties = sum(math.comb(count, 2) for count in Counter(scores).values())
    chance_of_a_tie = (ties + 1) / (math.comb(len(scores), 2) + 2)
    reruns = math.ceil(math.log(LUCKY_REPEATS) / math.log(chance_of_a_tie))
    if not ties:
        return min(reruns - 1, 2)  # a few distinct scores are little proof, but give no cause for suspicion
    return min(reruns - 1, MOST_CHAMPION_RERUNS)
