"""Gaussian process regression, which predicts a design's loss and says how unsure that prediction is.

The losses y are standardised. Two points x and x' have the Matérn 5/2 covariance

    k = signal · (1 + √5·r + 5·r²/3) · exp(-√5·r),    where r² = Σⱼ relevanceⱼ · (xⱼ - x'ⱼ)²,

so a feature's relevance is its inverse squared length scale. A loss that is the mean of n seeds has the noise variance
noise / n. K is the covariance of the known points with that noise on its diagonal, and L is its Cholesky factor.

The hyperparameters are the relevances, the noise and the signal, in that order. They are held as logarithms, each of
which has a normal prior.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cho_factor, cho_solve, solve_triangular
from scipy.optimize import minimize
from scipy.special import ndtr as normal_cdf

from nightloop.search.proposers.features import Features

Array = NDArray[np.float64]


class Prior(NamedTuple):
    """A normal prior on the logarithm of a hyperparameter."""

    mean: float
    deviation: float

    @property
    def bounds(self) -> tuple[float, float]:
        """The range that a fit stays in."""
        return self.mean - 4 * self.deviation, self.mean + 3 * self.deviation


NOISE = "(noise)"
SIGNAL = "(signal)"
PRIORS = {NOISE: Prior(-4.0, 1.5), SIGNAL: Prior(0.5, 1.0)}
RELEVANCE_PRIOR = Prior(-0.7, 1.0)
FIT_STEPS = 12
"""How often a fit may evaluate the posterior. It starts from the last fit, so a few steps are enough."""
FIT_DECIMALS = 3
JITTER = 1e-8
"""Added to the diagonal, so that rounding cannot keep K from being positive definite."""
LEAST_VARIANCE = 1e-10
LOWEST_Z = -30
"""Much below this, the expected improvement underflows to 0, which has no logarithm."""


class Hyperparameters(NamedTuple):
    """The hyperparameters themselves, not their logarithms."""

    relevance: Array
    noise: float
    signal: float

    @classmethod
    def from_logs(cls, logs: Array) -> "Hyperparameters":
        return cls(relevance=np.exp(logs[:-2]), noise=math.exp(logs[-2]), signal=math.exp(logs[-1]))


class GaussianProcess:
    """The posterior over losses, given those of some points. Lower is better."""

    fitted: Array
    """The posterior mean at the known points: their losses, less as much luck as their neighbours reveal."""

    def __init__(
        self,
        points: Sequence[Features],
        losses: Array,
        *,
        seeds: Array,
        pending: Sequence[Features] = (),
        logs: Mapping[str, float] | None = None,
    ) -> None:
        """`seeds` says of how many trials each loss is the mean. `logs` is what an earlier `fit` returned.

        The `pending` points are those of trials in flight. They lower the variance around them, and leave the mean.
        """
        every_point = [*points, *pending]
        self._features = sorted(set().union(*every_point))
        self._x = self._matrix(every_point)
        self._y = (losses - losses.mean()) / (losses.std() or 1)
        self._seeds = seeds
        self._priors = {name: PRIORS.get(name, RELEVANCE_PRIOR) for name in [*self._features, NOISE, SIGNAL]}
        earlier = logs or {}
        self._factorise(np.array([earlier.get(name, prior.mean) for name, prior in self._priors.items()]))

    def fit(self) -> dict[str, float]:
        """Take a few steps towards the most probable hyperparameters, and return their logarithms by name."""
        bounds = [prior.bounds for prior in self._priors.values()]
        found = minimize(
            self.negative_log_posterior,
            self._logs,
            jac=True,
            bounds=bounds,
            options={"maxfun": FIT_STEPS},
        )
        self._factorise(found.x.round(FIT_DECIMALS))
        return dict(zip(self._priors, self._logs.tolist(), strict=True))

    def predict(self, points: Sequence[Features]) -> tuple[Array, Array]:
        """The posterior mean and standard deviation of each point's standardised loss.

        With v = L⁻¹·k(known points, x), the mean is vᵀ·L⁻¹·y and the variance is signal - vᵀ·v.
        """
        relevance, _, signal = Hyperparameters.from_logs(self._logs)
        distances = _squared_distances(self._x, self._matrix(points), relevance)
        distances = distances + self._unseen_squares(points) * math.exp(RELEVANCE_PRIOR.mean)
        whitened = solve_triangular(self._cholesky, signal * _matern(distances), lower=True, check_finite=False)
        mean = self._whitened_y @ whitened[: len(self._y)]  # the pending points' rows come last, and have no y
        variance = np.maximum(signal - (whitened**2).sum(0), LEAST_VARIANCE)
        return mean, np.sqrt(variance)

    @property
    def noise(self) -> float:
        return math.sqrt(Hyperparameters.from_logs(self._logs).noise)

    def joint(self, points: Sequence[Features]) -> tuple[Array, Array]:
        """The posterior mean and covariance of the points' standardised losses. Trials in flight are left out."""
        relevance, _, signal = Hyperparameters.from_logs(self._logs)
        known = len(self._y)
        x = self._matrix(points)
        across = signal * _matern(_squared_distances(self._x[:known], x, relevance))
        whitened = solve_triangular(self._cholesky[:known, :known], across, lower=True)
        prior = signal * _matern(_squared_distances(x, x, relevance))
        return self._whitened_y @ whitened, prior - whitened.T @ whitened

    def log_expected_improvement(self, points: Sequence[Features]) -> Array:
        """The logarithm of how far each point is expected to get below the best fitted loss.

        That is deviation · (z·Φ(z) + φ(z)), where z = (best - mean) / deviation.
        """
        mean, deviation = self.predict(points)
        z = np.maximum((self.fitted.min() - mean) / deviation, LOWEST_Z)
        normal_density = np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)
        return np.log(deviation * (z * normal_cdf(z) + normal_density))

    def negative_log_posterior(self, logs: Array) -> tuple[float, Array]:
        """What `fit` minimises, up to a constant, and its gradient with respect to `logs`."""
        misfit, misfit_gradient = self._negative_log_likelihood(logs)
        prior_means, prior_deviations = np.array(list(self._priors.values())).T
        prior_z = (logs - prior_means) / prior_deviations
        return misfit + prior_z @ prior_z / 2, misfit_gradient + prior_z / prior_deviations

    def _negative_log_likelihood(self, logs: Array) -> tuple[float, Array]:
        """yᵀ·K⁻¹·y / 2 + log|K| / 2, and its gradient with respect to `logs`."""
        relevance, noise, signal = Hyperparameters.from_logs(logs)
        x = self._x[: len(self._y)]
        distances = _squared_distances(x, x, relevance)
        covariance = signal * _matern(distances)
        noises = noise / self._seeds
        cholesky = cho_factor(covariance + np.diag(noises + JITTER), lower=True, check_finite=False)
        inverse = cho_solve(cholesky, np.eye(len(x)), check_finite=False)
        alpha = inverse @ self._y
        half_log_determinant = np.log(cholesky[0].diagonal()).sum()
        value = self._y @ alpha / 2 + half_log_determinant

        # The chain rule, from the derivative by each entry of K, through that by each r², to that by each logarithm.
        by_covariance = (inverse - np.outer(alpha, alpha)) / 2
        root = np.sqrt(5 * distances)
        by_distance = by_covariance * (-5 / 6 * signal) * (1 + root) * np.exp(-root)
        by_relevance = 2 * relevance * (by_distance.sum(0) @ x**2 - ((by_distance @ x) * x).sum(0))
        by_noise = by_covariance.diagonal() @ noises
        by_signal = (by_covariance * covariance).sum()
        return value, np.array([*by_relevance, by_noise, by_signal])

    def _factorise(self, logs: Array) -> None:
        """Adopt these hyperparameters, and compute the Cholesky factor that all predictions share."""
        self._logs = logs
        relevance, noise, signal = Hyperparameters.from_logs(logs)
        known = len(self._y)
        seeds = np.pad(self._seeds, (0, len(self._x) - known), constant_values=1)  # a pending point is one trial
        covariance = signal * _matern(_squared_distances(self._x, self._x, relevance))
        self._cholesky = np.linalg.cholesky(covariance + np.diag(noise / seeds + JITTER))

        # The leading block of a Cholesky factor is the factor of the leading block: that of the known points alone.
        known_cholesky = self._cholesky[:known, :known]
        self._whitened_y = solve_triangular(known_cholesky, self._y, lower=True)
        alpha = solve_triangular(known_cholesky, self._whitened_y, lower=True, trans="T")
        self.fitted = covariance[:known, :known] @ alpha

    def _matrix(self, points: Sequence[Features]) -> Array:
        """A row for each point, and a column for each feature that the process knows."""
        x = np.zeros((len(points), len(self._features)))
        for row, point in enumerate(points):
            x[row] = [point.get(name, 0.0) for name in self._features]
        return x

    def _unseen_squares(self, points: Sequence[Features]) -> Array:
        """Each point's sum of squares over the features that no known point has, and that so have no column."""
        known = set(self._features)
        sums = np.zeros(len(points))
        for row, point in enumerate(points):
            sums[row] = sum(point[name] ** 2 for name in sorted(point.keys() - known))
        return sums


def _squared_distances(a: Array, b: Array, relevance: Array) -> Array:
    """r² from each row of `a` to each row of `b`. Rounding may take it below 0, so it is clipped."""
    return np.maximum(0, (a**2 @ relevance)[:, None] + b**2 @ relevance - 2 * (a * relevance) @ b.T)


def _matern(squared_distances: Array) -> Array:
    """The Matérn 5/2 correlation."""
    root = np.sqrt(5 * squared_distances)
    return (1 + root + root**2 / 3) * np.exp(-root)
