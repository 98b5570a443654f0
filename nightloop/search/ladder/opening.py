"""The way to the first champion. All start candidates run at the shortest rung, and only the best of them go higher."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Candidate, Role
from nightloop.search import retries
from nightloop.search.ladder.climbs import MOST_SPOILED, may_climb
from nightloop.search.ladder.forecast import forecasts_of, last_champions
from nightloop.search.ladder.night import Night
from nightloop.search.proposal import Proposal, Situation, proposal_of, unused_seed
from nightloop.search.verdicts.submissions import has_senders
from nightloop.search.verdicts.target import target_in_sight

OPENING_SHARE = 0.04
"""At each higher rung, the start candidates may take this share of the night."""
MOST_AT_A_MIDDLE_RUNG = 4
MOST_AT_THE_FINAL_RUNG = 2
CARRIED_OVER = 3
"""After a move to other hardware or a change of inputs, so many leaders run again at the shortest rung."""


def wants_a_champion(situation: Situation, night: Night) -> bool:
    """Whether the best start is crowned at once. In a night too short for a test, nobody could then replace it."""
    config = situation.config
    has_a_use = config.search.strategy == "none" or target_in_sight(situation.history, config.target)
    return night.holds_tests or has_a_use or has_senders(situation)


def is_under_way(situation: Situation, night: Night) -> bool:
    """Whether the first champion is still to come from the start candidates. If none works, anybody may become that."""
    if situation.history.champion_verdict or not wants_a_champion(situation, night):
        return False
    return bool(_entrants(situation, night))


def may_crown(situation: Situation) -> bool:
    """Whether the first champion may be picked from the scores that there are at the final budget."""
    history = situation.history
    night = Night(situation)
    if history.leader() is None:
        return False
    if night.awaits_a_final_trial:
        return False
    if night.finals_left() < 1:
        return True
    return wants_a_champion(situation, night) and next(_climbs(situation, night), None) is None


def required_trial(situation: Situation, night: Night) -> Proposal | None:
    """The next of the trials that run under any strategy."""
    proposal = _start(situation, night) or _carry_over(situation.history, night)
    if proposal or not is_under_way(situation, night):
        return proposal
    return next(_climbs(situation, night), None)


def _start(situation: Situation, night: Night) -> Proposal | None:
    """A short trial for the first start candidate that needs one."""
    history = situation.history
    for name, design in situation.starts:
        if design.id not in history.candidates:
            return replace(proposal_of(situation, design, Role.START, name), budget=night.short)
        if history.champion_verdict:
            continue
        tries = history.at(night.short).comparable_trials(design.id)
        if not tries:
            return Proposal(history.candidates[design.id], Role.MOVED, budget=night.short)
        is_spoiled = all(trial.spoiled for trial in tries) and not retries.given_up(history, tries)
        if is_spoiled and (retries.has_worked_since(history, tries[-1]) or len(tries) < retries.STRIKES):
            return Proposal(history.candidates[design.id], Role.RETRY, budget=night.short)
    return None


def _carry_over(history: History, night: Night) -> Proposal | None:
    """A trial under the present conditions for a leader under earlier ones, or for the champion."""
    shortest = history.at(night.short)
    for candidate in (*history.ranked(comparable=False, top=CARRIED_OVER), *shortest.ranked(False, CARRIED_OVER)):
        if not shortest.comparable_trials(candidate.id):
            return Proposal(candidate, Role.MOVED, budget=night.short)
    champion = history.champion()
    if champion and not history.comparable_trials(champion.id) and night.fits(night.final):
        return Proposal(champion, Role.MOVED)
    return None


def _climbs(situation: Situation, night: Night) -> Iterator[Proposal]:
    """The climbs that the first champion waits for, at the lowest rung at which there are any."""
    history = situation.history
    entrants = _entrants(situation, night)
    for source, target in pairwise(night.rungs):
        if any(_is_running(history, entrant, source) for entrant in entrants):
            return
        standing = [forecast for forecast in forecasts_of(situation, night.rungs) if forecast.candidate.id in entrants]
        standing.sort(key=lambda forecast: history.at(forecast.rung).is_infeasible(forecast.candidate.id))
        there = [key for key in entrants if _has_a_chance(history.at(target), key)]
        for forecast in standing:
            is_wanted = len(there) < _places(night, target) and forecast.rung == source
            if is_wanted and may_climb(history, forecast.candidate, source) and night.fits(target):
                yield _climb(situation, night, forecast.candidate, target)


def _entrants(situation: Situation, night: Night) -> list[str]:
    """The start candidates and the champions of other budgets, as far as they work."""
    history = situation.history
    keys = dict.fromkeys([*situation.start_ids, *last_champions(history)])
    return [key for key in keys if _may_yet_work(history, night, key)]


def _may_yet_work(history: History, night: Night, candidate: str) -> bool:
    """Whether a candidate may get a feasible score at the final budget, or has one."""
    trials = [trial for trial in history.trials_of(candidate) if history.is_current(trial)]
    if candidate in history.fouls or any(trial.at_fault for trial in trials) or history.is_infeasible(candidate):
        return False
    has_begun = any(trial.sound or not trial.state.finished for trial in trials if trial.budget in night.rungs)
    spoiled_climbs = [trial for trial in trials if trial.spoiled and trial.budget != night.short]
    return has_begun and len(spoiled_climbs) < MOST_SPOILED


def _has_a_chance(view: History, candidate: str) -> bool:
    """Whether a candidate has a score at that rung, or one is on its way."""
    trials = view.comparable_trials(candidate)
    return any(trial.sound or not trial.state.finished for trial in trials)


def _is_running(history: History, candidate: str, rung: float) -> bool:
    return any(not trial.state.finished for trial in history.at(rung).comparable_trials(candidate))


def _places(night: Night, rung: float) -> int:
    """How many of the entrants run at that rung."""
    afforded = OPENING_SHARE * night.plan.length * night.cost(night.final) / night.cost(rung)
    most = MOST_AT_THE_FINAL_RUNG if rung == night.final else MOST_AT_A_MIDDLE_RUNG
    return max(1, math.floor(min(most, afforded)))


def _climb(situation: Situation, night: Night, candidate: Candidate, rung: float) -> Proposal:
    # On a seed that no challenger begins with, the first champion's trial is one that a test can borrow.
    lends_it = rung == night.final and not situation.history.traits.may_ignore_seed
    seed = unused_seed(situation, candidate.id) if lends_it else None
    return Proposal(candidate, Role.START, budget=rung, seed=seed)
