"""The surrogate's own offers to `auto`: the points of the space that it rates highest.

A space mixes ranges, steps, choices and conditions, so the search for them needs no gradient. It rates a crowd of
points at once, keeps the best few, and mutates those for the next generation.
"""

from collections.abc import Iterator

import numpy as np

from nightloop.runs.ledger.records import Candidate
from nightloop.search.design import Design
from nightloop.search.model.encoding import Array, Encoding
from nightloop.search.proposal import Situation
from nightloop.search.proposers.offers import Offer, RatedOffer, rate
from nightloop.search.proposers.surrogate import Surrogate
from nightloop.search.proposers.walk_offers import best_of_each_setting

PROPOSER = "gp"
SETTINGS = 2
"""So many of the leading settings each get an offer."""
RANDOM_POINTS = 128
ORIGINS = 5
"""The first generation has random points, and mutants of so many of the best observations."""
PARENTS = 4
MUTANTS = 96
REACHES = (0.5, 0.5, 0.25, 0.12, 0.06)
"""For each generation, the largest step of a mutation, as a share of a range."""
STEP_SPREAD = 20.0
"""The smallest step is so many times smaller."""
RECIPE_PULL = 40.0
"""A language model starts from a good recipe, so far ones are rated down by this, over the number of observations."""
LOOK_DOWN = 256
"""So many of the best-rated points are looked through for one that is new."""


def recipe_offers(situation: Situation, surrogate: Surrogate) -> list[RatedOffer]:
    """The best untried parameters for each of the settings in the lead."""
    offers = []
    for parent in best_of_each_setting(surrogate.leaders, SETTINGS):
        if design := best_untried(situation, surrogate, parent):
            offers.append(Offer(design=design, proposer=PROPOSER, parent=parent))
    return rate(surrogate, offers)


def best_untried(situation: Situation, surrogate: Surrogate, parent: Candidate) -> Design | None:
    """The parent's setting or code, with the most promising parameters that it has not been tried with."""
    rng = np.random.default_rng(situation.rng(PROPOSER, len(situation.history.trials)).getrandbits(64))
    designs = _best_first(situation, surrogate, parent, rng)
    return next((design for design in designs if design.id not in situation.history.candidates), None)


def _best_first(
    situation: Situation, surrogate: Surrogate, parent: Candidate, rng: np.random.Generator
) -> Iterator[Design]:
    """Designs that have the parent's setting, from the highest rating down."""
    layout = surrogate.layout
    encoding = layout.encoding
    setting = situation.moves.design(parent).setting
    base = Design(setting, situation.within_space({}))
    own_features = encoding.to_features(layout.coordinates([situation.moves.design(parent)]))
    pull = RECIPE_PULL / len(surrogate.observations) if situation.history.traits.trains_models else 0.0

    parents = layout.coordinates([seen.design for seen in surrogate.best_first[:ORIGINS]])
    newcomers = encoding.from_shares(rng.random((RANDOM_POINTS, len(encoding.space))))
    points = newcomers[:0]
    ratings = np.empty(0)
    for reach in REACHES:
        generation = np.vstack([newcomers, _mutants(encoding, parents, reach, rng)])
        points = np.vstack([points, generation])
        squared_distances = ((encoding.to_features(generation) - own_features) ** 2).sum(axis=1)
        acquisition = surrogate.acquisition(layout.variants(base, generation))
        ratings = np.append(ratings, acquisition - pull * squared_distances)
        _, distinct = np.unique(-ratings.round(9), return_index=True)  # equal points have equal ratings
        parents = points[distinct[:PARENTS]]
        newcomers = newcomers[:0]

    for coordinates in points[distinct[:LOOK_DOWN]]:
        yield Design(setting, situation.within_space(encoding.params(coordinates)))


def _mutants(encoding: Encoding, parents: Array, reach: float, rng: np.random.Generator) -> Array:
    """Copies of the parents, in each of which some numbers take a step and some choices are drawn anew."""
    shape = (MUTANTS, parents.shape[1])
    is_list = encoding.choice_counts > 0
    shares = rng.random(shape)
    drawn = np.where(is_list, np.floor(shares * encoding.choice_counts), shares)
    copies = parents[rng.integers(len(parents), size=MUTANTS)]
    copies = np.where(np.isnan(copies), drawn, copies)  # a mutation may bring a parameter into existence

    step_sizes = reach / STEP_SPREAD ** rng.random((MUTANTS, 1))
    changed = np.where(is_list, drawn, copies + step_sizes * rng.normal(size=shape))

    # From one parameter to all, with few more often than many.
    counts = np.rint(shape[1] ** rng.random((MUTANTS, 1)))
    mutates = rng.random(shape).argsort(axis=1) < counts
    return encoding.snapped(np.where(mutates, changed, copies))
