"""Designs as points for the kernel: the features of their parameters, and then those of their settings."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from nightloop.config.recipe import Recipe
from nightloop.runs.code.store import Code
from nightloop.search.design import Design
from nightloop.search.model.encoding import Array, Encoding
from nightloop.search.model.kernel import Kernel, Points
from nightloop.search.proposal import Situation
from nightloop.search.proposers.features import Features, setting_features
from nightloop.search.proposers.observations import Observation
from nightloop.search.proposers.state_keys import space_key

CACHED_DESIGNS = 4096
_encodings: dict[str, Encoding] = {}
"""By the space's key. The one encoding of a space serves every turn, and so does what is cached for it."""


class Layout:
    """Which feature has which column. There is one for each feature of the space, and of any of these designs."""

    def __init__(self, situation: Situation, observations: Sequence[Observation], pending: Sequence[Design]) -> None:
        self._config = situation.config
        self._has_recipes = situation.history.traits.trains_models
        self.encoding = _encoding_of(situation)
        others = [self._other_features(seen.design, seen.conditions) for seen in observations]
        names = set[str]().union(*others, *map(self._other_features, pending))
        self._columns = {name: column for column, name in enumerate(sorted(names))}
        self.kernel = Kernel(self.encoding, list(self._columns))
        self.observed = self._points(self.coordinates([seen.design for seen in observations]), others)
        """The observations' points."""

    def coordinates(self, designs: Sequence[Design]) -> Array:
        rows = [_encoded(self.encoding, design, self._has_recipes)[0] for design in designs]
        return np.array(rows, float).reshape(len(designs), len(self.encoding.space))

    def points(self, designs: Sequence[Design]) -> Points:
        """The designs' points, under the present conditions."""
        return self._points(self.coordinates(designs), [self._other_features(design) for design in designs])

    def variants(self, design: Design, coordinates: Array) -> Points:
        """The points of a design with other values for the parameters of the space."""
        return self._points(coordinates, [self._other_features(design)])

    def _other_features(self, design: Design, conditions: str | None = None) -> Features:
        _, leftovers = _encoded(self.encoding, design, self._has_recipes)
        if isinstance(design.setting, Code):
            features = leftovers | {f"code={design.setting.id}": 1.0}
        else:
            features = leftovers | setting_features(design.setting, self._config.lm.context)
        if conditions:
            features[conditions] = 1.0
        return features

    def _points(self, coordinates: Array, other_features: Sequence[Features]) -> Points:
        """`other_features` has an entry for each row of the coordinates, or one for them all."""
        others = np.zeros((len(other_features), len(self._columns)))
        novelty = np.zeros(len(other_features))
        for row, features in enumerate(other_features):
            for name, value in features.items():
                if name in self._columns:
                    others[row, self._columns[name]] = value
                else:
                    novelty[row] += value**2
        rows = len(coordinates)
        matrix = np.hstack([self.encoding.to_features(coordinates), np.broadcast_to(others, (rows, others.shape[1]))])
        return self.kernel.points(matrix, np.broadcast_to(novelty, rows))


def _encoding_of(situation: Situation) -> Encoding:
    key = space_key(situation.config.space)
    if key not in _encodings:
        _encodings[key] = Encoding(situation.config.space)
    return _encodings[key]


@lru_cache(CACHED_DESIGNS)
def _encoded(encoding: Encoding, design: Design, is_recipe: bool) -> tuple[list[float], Features]:
    """The coordinates of a design's parameters, and the features of those that the space does not hold."""
    params = design.params
    if is_recipe:  # an older one lacks the parameters that came later, and was trained with their defaults
        params = {**Recipe().params, **params}
    return encoding.coordinates(params), encoding.leftovers(params)
