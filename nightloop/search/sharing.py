"""How the trials are shared between the tuner, which is the search's own proposer, and an agent that submits.

A tuner that pays has the free workers, and gets its turn even while submissions queue up. One that has gone flat
*rests* while an agent is at work, and only retunes some of the agent's ideas (`near_misses`).
"""

from collections.abc import Iterable
from itertools import takewhile

from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import CONFIRMING, Candidate, Role, Ruling, Trial, Verdict
from nightloop.search.proposal import Situation
from nightloop.search.proposers.retune import RETUNE
from nightloop.search.verdicts.accounts import latest_trials, tuners_trials, weight
from nightloop.search.verdicts.champion import crowned_champion
from nightloop.search.verdicts.noise import LOOK_BACK

PATIENCE = 8
PATIENCE_PER_PARAMETER = 4
PATIENCE_FOR_SETTINGS = 24
"""The tuner is flat after so many candidates without a gain: more for each parameter, and if it edits models too."""
PATIENCE_ON_A_LADDER = 0.4
"""A ladder tries many candidates in the time of one final trial, so it gets only this share of that many."""
SMALLEST_GAIN = 0.02
"""A promotion counts as a gain if it is this share of all that the search has gained."""
TURN_WINDOW = 12
"""The tuner's share is taken of so many of the latest trials."""
SHARE = 1 / 3
SHARE_AS_CHAMPION = 1 / 2
"""The tuner's share while submissions wait. It is larger while the champion is the tuner's own."""


def tuner_pays(situation: Situation) -> bool:
    """Whether the tuner has made a champion lately, or has not yet had a fair chance to.

    Only the latest trials count, so a flat tuner gets another chance once the agent has had a few hundred.
    """
    history = situation.history
    last_gain = max((verdict.trials for verdict in history.verdicts if _is_tuners_gain(history, verdict)), default=0)
    since = takewhile(lambda trial: trial.id > last_gain, tuners_trials(history, LOOK_BACK))
    tried = [trial for trial in since if trial.proposer not in (*CONFIRMING, RETUNE)]
    return _weight_of(history, tried) < _patience(situation)


def tuner_rests(situation: Situation) -> bool:
    """Whether the tuner leaves the search's trials and time to an agent."""
    return situation.agent_is_active and situation.history.champion_verdict is not None and not tuner_pays(situation)


def is_tuners_turn(situation: Situation) -> bool:
    """Whether submissions have had more than their share of the latest trials."""
    history = situation.history
    champion = crowned_champion(history)
    if champion is None or history.open_verdict:
        return False
    share = SHARE_AS_CHAMPION if _is_tuners(champion) else SHARE
    everyones = _weight_of(history, latest_trials(history, TURN_WINDOW))
    others = everyones - _weight_of(history, tuners_trials(history, TURN_WINDOW))
    return others > (1 - share) * TURN_WINDOW


def _weight_of(history: History, trials: Iterable[Trial]) -> float:
    return sum(weight(history, trial) for trial in trials)


def _patience(situation: Situation) -> float:
    patience = PATIENCE + PATIENCE_PER_PARAMETER * len(situation.config.space)
    if situation.history.traits.edits_settings:
        patience += PATIENCE_FOR_SETTINGS
    if situation.config.budget.is_ladder:
        return PATIENCE_ON_A_LADDER * patience
    return patience


def _is_tuners(candidate: Candidate) -> bool:
    return candidate.proposer not in (Role.START, Role.SUBMIT)


def _is_tuners_gain(history: History, verdict: Verdict) -> bool:
    """Whether the verdict promoted one of the tuner's candidates, and for more than a last digit."""
    if verdict.ruling is not Ruling.BETTER or not _is_tuners(history.candidates[verdict.challenger]):
        return False
    if verdict.seeds:  # only a gain well above the noise wins a test
        return True
    first = history.loss(history.verdicts[0].challenger)
    before = history.loss(verdict.champion or "")
    after = history.loss(verdict.challenger)
    if first is None or before is None or after is None:
        return True
    return before - after >= SMALLEST_GAIN * (first - after)
