"""`auto`: several proposers offer designs, and the trial goes to the one that the surrogate rates highest.

The surrogate offers parameters of its own, and so does Optuna's TPE when those have stalled. For a language model, the
walk and the grafts offer settings, and the families behind the leader's get turns of their own.

An offer's priority is its expected improvement / (1 + misses), where `misses` counts the latest candidates in a row of
the same proposer that did no better than their parents. All of it is computed in logarithms.
"""

import math
from itertools import islice

from nightloop.runs.ledger.history import History
from nightloop.search.design import Design
from nightloop.search.model.gaussian_process import one_thread
from nightloop.search.proposal import Proposal, Situation, proposal_of
from nightloop.search.proposers.families import family_of, trailing_family
from nightloop.search.proposers.graft_offers import graft_offers
from nightloop.search.proposers.initial_design import DESIGN_SIZE, initial_points
from nightloop.search.proposers.observations import LATEST_KEPT
from nightloop.search.proposers.offers import Offer, RatedOffer, rate
from nightloop.search.proposers.recipe_offers import PROPOSER, recipe_offers
from nightloop.search.proposers.surrogate import Surrogate, surrogate_of
from nightloop.search.proposers.tpe import first_untried, suggestions, tune
from nightloop.search.proposers.walk_offers import walk_offers

OFFERING = (PROPOSER, "mcmc", "graft", "optuna")
"""The proposers that make offers."""
PATIENCE = 10
"""A proposer that has lost this many turns in a row gets the next, in case the surrogate underrates it."""
WORKERS_PER_OFFER = 24
"""One round of offers fills a trial for every so many workers, as rating offers takes time.

The runners-up are chosen without the newest results, but those are few beside the trials that are in flight anyway.
"""
STALL = 10
"""TPE makes offers only while so many of the surrogate's own in a row have missed."""
EFFORTS = (1, 8)
"""Factors on how widely the walk looks. The second is for a small space, in which the first may find nothing new."""


def propose(situation: Situation) -> Proposal | None:
    """A runner-up of the last round of offers if one is left, and otherwise the winner of a new round."""
    while situation.cache.offers:
        offer = situation.cache.offers.pop()
        if offer.design.id not in situation.history.candidates:
            return _to_proposal(situation, offer)
    with one_thread():
        return _new_round(situation)


def _new_round(situation: Situation) -> Proposal | None:
    history = situation.history
    points_known = len(history.candidates) + len(history.imported)
    if not history.traits.edits_settings and points_known < DESIGN_SIZE:
        proposal = first_untried(situation, initial_points(situation), PROPOSER)
        if proposal:
            return proposal
    if history.leader() is None and not history.ranked(comparable=False):
        return tune(situation)  # there is no score to learn from yet
    offers = _trailing_familys_offers(situation) or _new_offers(situation, surrogate_of(situation))
    if not offers:
        return tune(situation)

    ranked = _by_priority(history, offers)
    turns_lost = situation.state.get("waited", {})
    overdue = (offer for offer in ranked if turns_lost.get(offer.proposer, 0) >= PATIENCE)
    winner = next(overdue, ranked[0])
    situation.state_updates["waited"] = {name: turns_lost.get(name, 0) + 1 for name in OFFERING} | {winner.proposer: 0}

    runners_up = ranked[1 : situation.workers // WORKERS_PER_OFFER]
    situation.cache.offers.extend(reversed(runners_up))
    return _to_proposal(situation, winner)


def _trailing_familys_offers(situation: Situation) -> list[RatedOffer]:
    """If it is the turn of a family that is behind, the offers that would improve on its own best."""
    best = trailing_family(situation) if situation.history.traits.edits_settings else []
    if not best:
        return []
    family = family_of(situation.moves.design(best[0]))
    offers = _new_offers(situation, Surrogate(situation, focus=best))
    return [rated for rated in offers if family_of(rated.offer.design) == family]


def _new_offers(situation: Situation, surrogate: Surrogate) -> list[RatedOffer]:
    """All proposers' offers of designs that have not been tried, and whose size keeps the constraints."""
    for effort in EFFORTS:
        offers = recipe_offers(situation, surrogate) + _second_opinion(situation, surrogate)
        if situation.history.traits.edits_settings:
            offers += walk_offers(situation, surrogate, effort) + graft_offers(situation, surrogate)
        untried = [rated for rated in offers if rated.offer.design.id not in situation.history.candidates]
        allowed = [rated for rated in untried if situation.moves.keeps_constraints(rated.offer.design)]
        if allowed:
            return allowed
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
    return proposal_of(situation, offer.design, offer.proposer, offer.parent, offer.describe(situation.moves))


def _second_opinion(situation: Situation, surrogate: Surrogate) -> list[RatedOffer]:
    """TPE's suggestions, if they are due. They take long to make, and seldom win on the surrogate's own ratings."""
    is_overdue = situation.state.get("waited", {}).get("optuna", 0) >= PATIENCE
    if not is_overdue or _misses(situation.history, PROPOSER) < STALL:
        return []
    parent = surrogate.leaders[0]
    setting = situation.moves.design(parent).setting
    designs = [Design(setting, params) for params in suggestions(situation, random_draws=0)]
    return rate(surrogate, [Offer(design=design, proposer="optuna", parent=parent) for design in designs])
