"""The first points of a search, which are spread over the space before there is enough to learn from."""

from collections.abc import Iterator

import numpy as np

from nightloop.config.recipe import Params
from nightloop.search.model.encoding import Encoding
from nightloop.search.proposal import Situation

DESIGN_SIZE = 5
"""The surrogate takes over once so many points are known, the start included. It explores well enough by itself."""


def initial_points(situation: Situation) -> Iterator[Params]:
    """The middle of the space, and then a Latin hypercube: each parameter takes a value from each part of its range."""
    encoding = Encoding(situation.config.space)
    rng = np.random.default_rng(situation.rng("initial design").getrandbits(64))
    rows = DESIGN_SIZE - 2  # beside the start and the middle
    shape = (rows, len(encoding.space))
    parts = rng.random(shape).argsort(axis=0)
    hypercube = (parts + rng.random(shape)) / rows
    middle = np.full(len(encoding.space), 0.5)
    shares = hypercube if _starts_in_the_middle(situation) else np.vstack([middle, hypercube])
    for coordinates in encoding.from_shares(shares):
        yield situation.within_space(encoding.params(coordinates))


def _starts_in_the_middle(situation: Situation) -> bool:
    """Whether the start is the middle. It has fewer digits than a proposal, so the middle would pass for untried."""
    middle = situation.within_space({name: dimension.at(0.5) for name, dimension in situation.config.space.items()})
    return any(start.params == middle for _, start in situation.starts)
