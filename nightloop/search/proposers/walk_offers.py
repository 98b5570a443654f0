"""The walk's offers to `auto`: what short chains come across as they step on the surrogate's ratings, and leaps."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from nightloop.runs.ledger.records import Candidate
from nightloop.search.design import Design
from nightloop.search.proposal import Situation
from nightloop.search.proposers.offers import Offer, RatedOffer, rate
from nightloop.search.proposers.surrogate import Surrogate
from nightloop.search.walk.distributions import Choose, chooser
from nightloop.search.walk.leaps import fitted, leap
from nightloop.search.walk.metropolis import Position
from nightloop.search.walk.moves import Moves

LEADERS = 4
"""From how many of the best settings the walkers start."""
WALKERS = 16
STEPS = 3
TEMPERATURE = 0.5
"""The temperature of the walk on the surrogate's ratings."""
MOVE_TRIES = 12
"""How many moves a walker draws at most, in search of a legal one."""

T = TypeVar("T")


@dataclass(kw_only=True)
class _Walker:
    """A short chain that steps on the surrogate's ratings."""

    current: RatedOffer
    position: Position


def walk_offers(situation: Situation, surrogate: Surrogate, effort: int) -> list[RatedOffer]:
    """From each start a leap, and all that a short chain comes across."""
    moves = situation.moves
    rng = situation.rng("auto", len(situation.history.trials), effort)
    starts = rate(surrogate, _walk_starts(situation, surrogate.leaders, effort, rng))
    leaps = rate(surrogate, [replace(start, design=leap(moves, start.design, rng)) for start, _ in starts])
    return starts + leaps + _chains(moves, surrogate, starts, rng)


def best_of_each_setting(leaders: Sequence[Candidate], count: int) -> list[Candidate]:
    """The best settings, each as the candidate that has its best recipe."""
    by_setting: dict[str, Candidate] = {}
    for leader in leaders:
        by_setting.setdefault(leader.setting_id, leader)
    return list(by_setting.values())[:count]


def favouring_the_front(ranked: Sequence[T], rng: random.Random) -> T:
    """The better of two that are drawn at random."""
    return ranked[min(rng.randrange(len(ranked)), rng.randrange(len(ranked)))]


def _chains(moves: Moves, surrogate: Surrogate, starts: list[RatedOffer], rng: random.Random) -> list[RatedOffer]:
    """Every design that chains from these starts are offered. They step on the surrogate, which costs no trial."""
    choose = chooser(rng)
    walkers = [_Walker(current=start, position=Position(start.offer.design)) for start in starts]
    offers = []
    for _ in range(STEPS):
        # All walkers draw their moves first, so that the surrogate rates them in one batch.
        moving = []
        drawn = []
        for walker in walkers:
            if offer := _draw_offer(moves, walker, choose):
                moving.append(walker)
                drawn.append(offer)
        for walker, proposed in zip(moving, rate(surrogate, drawn), strict=True):
            offers.append(proposed)
            # Metropolis's rule: accept with the chance exp(gain / TEMPERATURE), or for certain if that is over 1.
            gain = proposed.rating - walker.current.rating
            if gain > TEMPERATURE * math.log(1 - rng.random()):
                walker.current = proposed
                walker.position = walker.position._replace(design=proposed.offer.design)
    return offers


def _walk_starts(situation: Situation, leaders: list[Candidate], effort: int, rng: random.Random) -> list[Offer]:
    """Where the walkers start: at the leaders' settings, all with the best recipe so far."""
    recipe = situation.within_space(leaders[0].params)
    origins = best_of_each_setting(leaders, LEADERS * effort)
    starts = []
    for _ in range(WALKERS * effort):
        parent = favouring_the_front(origins, rng)
        design = fitted(situation.moves, Design(situation.moves.design(parent).setting, recipe), rng)
        starts.append(Offer(design=design, proposer="mcmc", parent=parent))
    return starts


def _draw_offer(moves: Moves, walker: _Walker, choose: Choose) -> Offer | None:
    """The offer that is one legal move from the walker. Each draw uses up one of the steps in the walker's mode."""
    for _ in range(MOVE_TRIES):
        position = walker.position.ready(moves, choose)
        move = moves.propose(position.design, position.mode, choose)
        walker.position = position.after(position.design)
        if move:
            return replace(walker.current.offer, design=move.target)
    return None
