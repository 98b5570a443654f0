"""Gaussian process regression, which predicts a point's loss and says how unsure that prediction is.

It works on the warped losses y. One that is the mean of n seeds has the noise variance noise / n. K is the covariance
of the known points with that noise on its diagonal, and L is its Cholesky factor.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from copy import copy

import numpy as np
from scipy.linalg import cholesky
from scipy.linalg.lapack import dtrtri
from scipy.optimize import minimize
from scipy.special import erfcx
from threadpoolctl import ThreadpoolController

from nightloop.search.model.encoding import Array
from nightloop.search.model.kernel import NOISE, Kernel, Points
from nightloop.search.model.warp import BENDS, FIRST_BEND, Warp

BEND = "(bend)"
"""The name under which the warp's bend is stored among the hyperparameters."""
FIT_STEPS = 15
"""How often a fit may evaluate the posterior. It starts from the last fit, so a few steps are enough."""
FIT_DECIMALS = 3
PRIOR_REACH = 4
"""A hyperparameter stays within so many deviations of its prior's mean."""
JITTER = 1e-9
"""This share of the diagonal is added to it, so that rounding cannot keep K from being positive definite."""
SUPPOSED_SEEDS = 10.0
"""A supposed result counts as the mean of so many trials, so that it leaves little doubt at its point."""
LEAST_VARIANCE = 1e-10
Z_RANGE = (-1e4, 30.0)
"""Beyond these, the formula for the expected improvement loses its digits or overflows."""
_THREAD_POOLS = ThreadpoolController()


def one_thread() -> AbstractContextManager[object]:
    """Keeps the algebra to one thread. Idle BLAS threads spin, on cores that timed trials need."""
    return _THREAD_POOLS.limit(limits=1)


class GaussianProcess:
    """The posterior over losses, given those of some points. Lower is better."""

    warp: Warp
    y: Array

    def __init__(self, kernel: Kernel, points: Points, losses: Array, seeds: Array, fit: Mapping[str, float]) -> None:
        """`seeds` says of how many trials each loss is the mean. `fit` is what an earlier `refit` returned."""
        self._kernel = kernel
        self._points = points
        self._losses = losses
        self._seeds = seeds
        reach = PRIOR_REACH * kernel.prior_deviations
        self._bounds = np.array([kernel.prior_means - reach, kernel.prior_means + reach])
        logs = [fit.get(name, mean) for name, mean in zip(kernel.names, kernel.prior_means, strict=True)]
        self._logs = np.clip(logs, *self._bounds)
        self._adopt_warp(Warp(losses, fit.get(BEND, FIRST_BEND)))
        self._factorise()

    @property
    def noise(self) -> float:
        """The variance of one trial's y."""
        return math.exp(self._logs[NOISE])

    @property
    def fitted(self) -> Array:
        """The posterior mean at the known points: their y, less as much luck as their neighbours reveal."""
        return self.y - self._alpha * self.noise / self._seeds

    def refit(self, bends: Sequence[float] = BENDS) -> dict[str, float]:
        """Choose the likeliest warp, take a few steps towards the most probable hyperparameters, and return them."""
        self._adopt_warp(min((Warp(self._losses, bend) for bend in bends), key=self._misfit_of_warp))
        options = {"maxfun": FIT_STEPS}
        found = minimize(self.negative_log_posterior, self._logs, jac=True, bounds=self._bounds.T, options=options)
        self._logs = found.x.round(FIT_DECIMALS)
        self._factorise()
        return dict(zip(self._kernel.names, self._logs.tolist(), strict=True)) | {BEND: self.warp.bend}

    def predict(self, points: Points) -> tuple[Array, Array]:
        """The posterior mean and variance of each point's y, without the noise of a trial."""
        across = self._kernel.covariance(self._logs, self._points, points)
        explained = ((self._whitener @ across) ** 2).sum(0)
        variance = self._kernel.variance(self._logs, points) - explained
        return self._alpha @ across, np.maximum(variance, LEAST_VARIANCE)

    def joint(self, points: Points) -> tuple[Array, Array]:
        """The posterior mean of the points' y, and their covariance."""
        across = self._kernel.covariance(self._logs, self._points, points)
        whitened = self._whitener @ across
        return self._alpha @ across, self._kernel.covariance(self._logs, points, points) - whitened.T @ whitened

    def supposing(self, points: Points, y: Array) -> "GaussianProcess":
        """The posterior if these points were known to have this y. It is only for predictions."""
        supposed = copy(self)
        supposed._points = self._points.join(points)
        supposed.y = np.append(self.y, y)
        supposed._seeds = np.append(self._seeds, np.full(len(y), SUPPOSED_SEEDS))
        supposed._factorise()
        return supposed

    def negative_log_posterior(self, logs: Array) -> tuple[float, Array]:
        """yᵀ·K⁻¹·y / 2 + log|K| / 2 plus the priors' terms, and its gradient with respect to `logs`."""
        whitener = self._inverse_factor(logs)
        inverse = whitener.T @ whitener
        alpha = inverse @ self.y
        misfit = self.y @ alpha / 2 - np.log(whitener.diagonal()).sum()

        by_covariance = (inverse - np.outer(alpha, alpha)) / 2
        gradient = self._kernel.gradient(logs, self._points, by_covariance)
        gradient[NOISE] = by_covariance.diagonal() @ (math.exp(logs[NOISE]) / self._seeds)

        prior_z = (logs - self._kernel.prior_means) / self._kernel.prior_deviations
        return misfit + prior_z @ prior_z / 2, gradient + prior_z / self._kernel.prior_deviations

    def _adopt_warp(self, warp: Warp) -> None:
        self.warp = warp
        self.y = warp(self._losses)

    def _misfit_of_warp(self, warp: Warp) -> float:
        """The negative log likelihood of the losses themselves, with K at whichever scale suits this warp best."""
        whitened = self._whitener @ warp(self._losses)
        scale = max(float(whitened @ whitened), LEAST_VARIANCE)
        return len(whitened) / 2 * math.log(scale) + float(np.log(warp.loss_per_unit(self._losses)).sum())

    def _factorise(self) -> None:
        """Compute what all predictions share: L⁻¹ and K⁻¹·y."""
        self._whitener = self._inverse_factor(self._logs)
        self._alpha = self._whitener.T @ (self._whitener @ self.y)

    def _inverse_factor(self, logs: Array) -> Array:
        covariance = self._kernel.covariance(logs, self._points, self._points)
        covariance += np.diag(math.exp(logs[NOISE]) / self._seeds + JITTER * covariance.diagonal())
        inverse, _ = dtrtri(cholesky(covariance, lower=True, check_finite=False), lower=True)
        return inverse


def log_expected_improvement(best: float, mean: Array, deviation: Array) -> Array:
    """The logarithm of how far normal variables are expected to get below `best`.

    That is deviation · φ(z) · (1 + z·Φ(z)/φ(z)), where z = (best - mean) / deviation. The ratio does not underflow, so
    even hopeless points keep their order.
    """
    z = np.clip((best - mean) / deviation, *Z_RANGE)
    ratio = math.sqrt(math.pi / 2) * erfcx(-z / math.sqrt(2))
    likely = np.log(deviation / math.sqrt(2 * math.pi)) - z**2 / 2 + np.log1p(z * ratio)
    certain = np.log(np.maximum(best - mean, deviation))
    return np.where(z < Z_RANGE[1], likely, certain)
