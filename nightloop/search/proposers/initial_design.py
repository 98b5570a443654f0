"""The first points of a search, which are spread over the space before there is enough to learn from."""

from collections.abc import Iterator

import numpy as np

from nightloop.config.recipe import Params
from nightloop.search.model.encoding import Encoding
from nightloop.search.proposal import Situation

MOST_POINTS = 6
MIDDLE = True


def design_size(situation: Situation) -> int:
    """How many observations a search needs before the surrogate takes over."""
    return min(len(situation.config.space) + 2, MOST_POINTS)


def initial_points(situation: Situation) -> Iterator[Params]:
    """The middle of the space, and then a Latin hypercube: each parameter takes a value from each part of its range."""
    encoding = Encoding(situation.config.space)
    rng = np.random.default_rng(situation.rng("initial design").getrandbits(64))
    shape = (design_size(situation) - 1 - MIDDLE, len(encoding.space))
    parts = rng.random(shape).argsort(axis=0)
    shares = np.vstack([np.full((int(MIDDLE), shape[1]), 0.5), (parts + rng.random(shape)) / max(shape[0], 1)])
    for coordinates in encoding.from_shares(shares):
        yield situation.within_space(encoding.params(coordinates))
