"""The covariance of two points' losses, as a Matérn part for interactions plus a part that adds up over features.

    k(x, x') = signal · (1 + √5·r + 5·r²/3) · exp(-√5·r) + Σᵢ weightᵢ · φᵢ(x) · φᵢ(x'),
    where r² = Σⱼ relevanceⱼ · (xⱼ - x'ⱼ)².

A feature's relevance is its inverse squared length scale. The basis functions φ are a constant, a slope for each
feature, a row of bumps for each number of the space, and one bowl over all those numbers. They carry what a trial shows
of one parameter to every value of the others, which the Matérn part alone learns slowly. The weights of a feature's
slope and bumps are in proportion to its relevance.

The hyperparameters are held as logarithms, each of which has a normal prior. Their names are stored in the ledger.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nightloop.search.model.encoding import Array, Encoding


class Prior(NamedTuple):
    """A normal prior on the logarithm of a hyperparameter."""

    mean: float
    deviation: float


SHARED_PRIORS = {
    "(slopes)": Prior(-1.2, 1.5),
    "(bumps)": Prior(-2.3, 1.5),
    "(bowl)": Prior(-0.8, 1.2),
    "(signal)": Prior(-0.5, 0.9),
    "(noise)": Prior(-4.5, 2.0),
}
SLOPES, BUMPS, BOWL, SIGNAL, NOISE = range(-len(SHARED_PRIORS), 0)
"""Where these stand among the hyperparameters, after the relevances."""
TOTAL_RELEVANCE = 16.0
"""What the relevances of the space's numbers are expected to add up to, so that more of them make each smoother."""
CATEGORY_RELEVANCE = 0.12
"""The expected relevance of a listed value, beside that of a number. Two values are further apart than two numbers."""
RELEVANCE_DEVIATION = 1.2
OTHER_PRIOR = Prior(-0.7, 1.0)
"""The prior on the relevance of a feature that is no part of the space."""
BUMP_CENTRES = np.linspace(-0.5, 0.5, 7)
BUMP_WIDTH = 0.14
BOWL_SCALE = 4.0


class Points(NamedTuple):
    """Some points, as the kernel needs them."""

    features: Array
    """A row for each point."""
    basis: Array
    """The basis functions at each point."""
    novelty: Array
    """Each point's sum of squares over the features that have no column, as no observation has them."""

    def take(self, rows: list[int]) -> "Points":
        return Points(*(part[rows] for part in self))

    def join(self, other: "Points") -> "Points":
        return Points(*(np.concatenate(parts) for parts in zip(self, other, strict=True)))


class Kernel:
    """The covariance over the features of a space, followed by `other_features`."""

    def __init__(self, encoding: Encoding, other_features: Sequence[str] = ()) -> None:
        self._numbers = len(encoding.number_features)
        self._features = len(encoding.features) + len(other_features)
        typical = TOTAL_RELEVANCE / max(len(encoding.space), 1)
        priors = dict.fromkeys(encoding.features, Prior(math.log(typical * CATEGORY_RELEVANCE), RELEVANCE_DEVIATION))
        priors |= dict.fromkeys(encoding.number_features, Prior(math.log(typical), RELEVANCE_DEVIATION))
        self.names = [*priors, *other_features, *SHARED_PRIORS]
        """Those of the hyperparameters."""
        rows = [*priors.values(), *[OTHER_PRIOR] * len(other_features), *SHARED_PRIORS.values()]
        self.prior_means, self.prior_deviations = np.array(rows).T

        # For each basis function but the constant and the bowl: its feature, and the hyperparameter of its kind.
        owners = [np.arange(self._features), np.arange(self._numbers).repeat(len(BUMP_CENTRES))]
        self._owners = np.concatenate(owners)
        self._kinds = len(self.names) + np.repeat([SLOPES, BUMPS], [len(part) for part in owners])

    def points(self, features: Array, novelty: Array | None = None) -> Points:
        """The points that have these rows of features."""
        numbers = features[:, : self._numbers]
        bumps = np.exp(-(((numbers[:, :, None] - BUMP_CENTRES) / BUMP_WIDTH) ** 2) / 2)
        bumps = bumps.reshape(len(features), self._numbers * len(BUMP_CENTRES))
        bowl = BOWL_SCALE * (numbers**2 - 1 / 12).sum(1, keepdims=True)  # its mean over the space is 0
        basis = np.hstack([features, bumps, bowl, np.ones((len(features), 1))])
        return Points(features, basis, np.zeros(len(features)) if novelty is None else novelty)

    def covariance(self, logs: Array, a: Points, b: Points) -> Array:
        """The covariance of each point of `a` with each of `b`."""
        local = math.exp(logs[SIGNAL]) * _matern(self._scaled_distances(logs, a, b))
        return local + (a.basis * self._weights(logs)) @ b.basis.T

    def variance(self, logs: Array, points: Points) -> Array:
        unseen_slopes = math.exp(logs[SLOPES] + OTHER_PRIOR.mean) * points.novelty
        return math.exp(logs[SIGNAL]) + points.basis**2 @ self._weights(logs) + unseen_slopes

    def gradient(self, logs: Array, points: Points, by_covariance: Array) -> Array:
        """The derivative of some quantity by `logs`, given its derivative by each entry of the points' covariance."""
        x = points.features
        signal = math.exp(logs[SIGNAL])
        distances = self._scaled_distances(logs, points, points)
        by_weight = self._weights(logs) * ((by_covariance @ points.basis) * points.basis).sum(0)
        by_owned_weight = by_weight[: len(self._owners)]
        by_square = by_covariance * (-5 / 6 * signal) * (1 + distances) * np.exp(-distances)  # by each r²
        by_relevance = 2 * (by_square.sum(0) @ x**2 - ((by_square @ x) * x).sum(0))

        gradient = np.zeros(len(logs))
        np.add.at(gradient, self._owners, by_owned_weight)
        np.add.at(gradient, self._kinds, by_owned_weight)
        gradient[: self._features] += np.exp(logs[: self._features]) * by_relevance
        gradient[BOWL] = by_weight[-2]
        gradient[SIGNAL] = signal * (by_covariance * _matern(distances)).sum()
        return gradient

    def _weights(self, logs: Array) -> Array:
        return np.exp(np.append(logs[self._owners] + logs[self._kinds], [logs[BOWL], 0.0]))

    def _scaled_distances(self, logs: Array, a: Points, b: Points) -> Array:
        """√5·r from each point of `a` to each of `b`."""
        relevance = np.exp(logs[: self._features])
        a_squares = a.features**2 @ relevance + math.exp(OTHER_PRIOR.mean) * a.novelty
        b_squares = b.features**2 @ relevance + math.exp(OTHER_PRIOR.mean) * b.novelty
        squares = a_squares[:, None] + b_squares - (2 * a.features * relevance) @ b.features.T
        return np.sqrt(5 * np.maximum(squares, 0))  # rounding may take a square below 0


def _matern(scaled_distances: Array) -> Array:
    """The Matérn 5/2 correlation."""
    return (1 + scaled_distances * (1 + scaled_distances / 3)) * np.exp(-scaled_distances)
