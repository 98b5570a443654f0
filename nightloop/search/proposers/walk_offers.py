"""The walk's offers to `auto`: what short chains come across as they step on the surrogate's ratings."""

import math
import random
from dataclasses import dataclass

from nightloop.runs.ledger.records import Candidate
from nightloop.search.design import Design
from nightloop.search.proposal import Situation
from nightloop.search.proposers.offers import Offer, RatedOffer, rate
from nightloop.search.proposers.surrogate import Surrogate
from nightloop.search.walk.distributions import Choose, chooser
from nightloop.search.walk.metropolis import Position
from nightloop.search.walk.moves import Moves

LEADERS = 4
"""From how many of the best candidates the walkers start."""
WALKERS = 16
STEPS = 3
TEMPERATURE = 0.5
"""The temperature of the walk on the surrogate's ratings."""
MOVE_TRIES = 12
"""How many moves a walker draws at most, in search of a legal one."""


@dataclass(kw_only=True)
class _Walker:
    """A short chain that steps on the surrogate's ratings."""

    current: RatedOffer
    position: Position


def walk_offers(situation: Situation, surrogate: Surrogate, effort: int) -> list[RatedOffer]:
    """Every design that short chains from the leaders come across. They step on the surrogate, which costs no trial."""
    rng = situation.rng("auto", len(situation.history.trials), effort)
    choose = chooser(rng)
    offers = rate(surrogate, _walk_starts(situation, surrogate.leaders, effort, rng))
    walkers = [_Walker(current=start, position=Position(start.offer.design)) for start in offers]

    for _ in range(STEPS):
        # All walkers draw their moves first, so that the surrogate rates them in one batch.
        moving = []
        drawn = []
        for walker in walkers:
            if offer := _draw_offer(situation.moves, walker, choose):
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
    # A setting that leads with several recipes is stood for by the best of them, in the place of the last.
    by_setting = {leader.setting_id: leader for leader in reversed(leaders[: LEADERS * effort])}
    origins = list(reversed(by_setting.values()))

    starts = []
    for _ in range(WALKERS * effort):
        rank = min(rng.randrange(len(origins)), rng.randrange(len(origins)))  # the lesser of two favours the front
        parent = origins[rank]
        design = Design(situation.moves.design(parent).setting, recipe)
        starts.append(Offer(design=design, proposer="mcmc", parent=parent))
    return starts


def _draw_offer(moves: Moves, walker: _Walker, choose: Choose) -> Offer | None:
    """The offer that is one legal move from the walker. Each draw uses up one of the steps in the walker's mode."""
    for _ in range(MOVE_TRIES):
        position = walker.position.ready(moves, choose)
        move = moves.propose(position.design, position.mode, choose)
        walker.position = position.after(position.design)
        if move:
            current = walker.current.offer
            return Offer(design=move.target, proposer="mcmc", parent=current.parent)
    return None
