"""Offers: the designs that `auto` chooses among."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nightloop.runs.ledger.records import Candidate
from nightloop.search.design import Design
from nightloop.search.proposal import design_edit
from nightloop.search.proposers.surrogate import Surrogate
from nightloop.search.walk.moves import Moves


@dataclass(frozen=True, kw_only=True)
class Offer:
    """A design that a proposer would like to try."""

    design: Design
    proposer: str
    parent: Candidate
    donor: str = ""
    """For a graft, the name of the model that gave the parts."""

    def describe(self, moves: Moves) -> str:
        """What it changes from its parent, in words."""
        edit = design_edit(moves.design(self.parent), self.design)
        return f"{edit} (as in {self.donor})" if self.donor else edit


class RatedOffer(NamedTuple):
    """An offer, with the surrogate's rating of it."""

    offer: Offer
    rating: float


def rate(surrogate: Surrogate, offers: Sequence[Offer]) -> list[RatedOffer]:
    ratings = surrogate.rate([offer.design for offer in offers])
    return [RatedOffer(offer, rating) for offer, rating in zip(offers, ratings, strict=True)]
