"""`auto`: Optuna and the walk each offer designs, and the trial goes to the one that the surrogate rates highest.

An offer's priority is its expected improvement / (1 + misses), where `misses` counts the latest candidates in a row of
the same proposer that did no better than their parents. All of it is computed in logarithms.
"""

import math
from itertools import islice

from threadpoolctl import ThreadpoolController

from nightloop.runs.ledger.history import History
from nightloop.search.design import Design
from nightloop.search.proposal import Proposal, Situation, proposal_of
from nightloop.search.proposers.offers import Offer, RatedOffer, rate
from nightloop.search.proposers.surrogate import LATEST_KEPT, Surrogate, surrogate_of
from nightloop.search.proposers.tpe import suggestions, tune
from nightloop.search.proposers.walk_offers import walk_offers

OFFERING = ("mcmc", "optuna")
"""The proposers that make offers."""
PATIENCE = 10
"""A proposer that has lost this many turns in a row gets the next, in case the surrogate underrates it."""
WORKERS_PER_OFFER = 24
"""One round of offers fills a trial for every so many workers, as rating offers takes time.

The runners-up are chosen without the newest results, but those are few beside the trials that are in flight anyway.
"""
RANDOM_RECIPES = 16
"""How many random recipes are offered beside those that TPE suggests."""
EFFORTS = (1, 8)
"""Factors on how widely the walk looks. The second is for a small space, in which the first may find nothing new."""
_THREAD_POOLS = ThreadpoolController()


def propose(situation: Situation) -> Proposal | None:
    """A runner-up of the last round of offers if one is left, and otherwise the winner of a new round."""
    while situation.cache:
        offer = situation.cache.pop()
        if offer.design.id not in situation.history.candidates:
            return _to_proposal(situation, offer)
    with _THREAD_POOLS.limit(limits=1):  # idle BLAS threads spin, on cores that timed trials need
        return _new_round(situation)


def _new_round(situation: Situation) -> Proposal | None:
    history = situation.history
    if history.leader() is None and not history.ranked(comparable=False):
        return tune(situation)  # there is no score to learn from yet
    offers = _new_offers(situation, surrogate_of(situation))
    if not offers:
        return tune(situation)

    ranked = _by_priority(history, offers)
    turns_lost = situation.state.get("waited", {})
    overdue = (offer for offer in ranked if turns_lost.get(offer.proposer, 0) >= PATIENCE)
    winner = next(overdue, ranked[0])
    situation.state_updates["waited"] = {name: turns_lost.get(name, 0) + 1 for name in OFFERING} | {winner.proposer: 0}

    runners_up = ranked[1 : situation.workers // WORKERS_PER_OFFER]
    situation.cache.extend(reversed(runners_up))
    return _to_proposal(situation, winner)


def _new_offers(situation: Situation, surrogate: Surrogate) -> list[RatedOffer]:
    """Both proposers' offers of designs that have not been tried."""
    for effort in EFFORTS:
        offers = _recipe_offers(situation, surrogate) + walk_offers(situation, surrogate, effort)
        untried = [rated for rated in offers if rated.offer.design.id not in situation.history.candidates]
        if untried:
            return untried
    return []


def _by_priority(history: History, offers: list[RatedOffer]) -> list[Offer]:
    """The offers, highest priority first."""
    # The surrogate is slow to believe that something never matters, so a run of misses divides what it expects.
    log_divisors = {name: math.log1p(_misses(history, name)) for name in OFFERING}

    def log_priority(rated: RatedOffer) -> float:
        return rated.rating - log_divisors[rated.offer.proposer]

    return [rated.offer for rated in sorted(offers, key=log_priority, reverse=True)]


def _misses(history: History, proposer: str) -> int:
    """How many of the proposer's latest candidates in a row did no better than their parents."""
    misses = 0
    for candidate in islice(reversed(history.candidates.values()), LATEST_KEPT):
        if candidate.proposer != proposer:
            continue
        loss = history.loss(candidate.id)
        parent_loss = history.loss(candidate.parent or "")
        if loss is not None and parent_loss is not None and loss < parent_loss:
            break
        misses += 1
    return misses


def _to_proposal(situation: Situation, offer: Offer) -> Proposal:
    return proposal_of(situation, offer.design, offer.proposer, offer.parent, offer.describe())


def _recipe_offers(situation: Situation, surrogate: Surrogate) -> list[RatedOffer]:
    """Optuna's suggestions, on each of the two settings in the lead."""
    leader = surrogate.leaders[0]
    other_settings = (candidate for candidate in surrogate.leaders if candidate.setting_id != leader.setting_id)
    parents = [leader, *islice(other_settings, 1)]
    offers = []
    for params in suggestions(situation, RANDOM_RECIPES):
        for parent in parents:
            design = Design(situation.moves.design(parent).setting, params)
            offers.append(Offer(design=design, proposer="optuna", parent=parent))
    return rate(surrogate, offers)
