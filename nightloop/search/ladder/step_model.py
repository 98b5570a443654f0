"""How a loss changes from one rung to the next: a Gaussian process over the candidates that have scores at both.

A *gap* is how far a loss is behind its rung's best, in units of a typical gap and on a scale that flattens disasters.

    gap above = level + (PERSISTENCE + b) · gap + (MOMENTUM + c) · last gain - (CATCH_UP + d) · slowness + f(x) + luck

Before any candidate has climbed, the constants say that gaps narrow and that slow starters catch up. Everything else
is learnt. Each step has its own level and b. The effects f of the features x are partly shared between steps, so the
many cheap climbs tell of the few dear ones.
"""

from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve, solve_triangular

from nightloop.search.model.encoding import Array

PERSISTENCE = 0.6
MOMENTUM = 0.1
CATCH_UP = 0.06
"""What is expected of a gap, of the gain over the step before, and of each doubling of the work in a training step."""
PERSISTENCE_DEVIATION = 0.25
MOMENTUM_DEVIATION = 0.2
CATCH_UP_DEVIATION = 0.1
LEVEL_DEVIATION = 1.0
SHARED = 0.6
"""The correlation of the features' effects on two different steps."""
LENGTH_SCALE = 0.7
EFFECT_SIZES = (0.02, 0.05, 0.12, 0.3, 0.8)
LUCK_SIZES = (0.01, 0.04, 0.15, 0.5)
"""The standard deviations of f and of luck that a fit chooses among."""
USUAL_EFFECT = 0.3
USUAL_LUCK = 0.1
"""Those that it expects, give or take a factor of e."""


class Steps(NamedTuple):
    """Candidates that are about to take a step, a row for each."""

    step: Array
    """The number of the rung that it leaves."""
    gap: Array
    last_gain: Array
    """How much more of its gap it closed on the step before than others did, or 0 if it has not taken that."""
    slowness: Array
    features: Array

    def expected_gap(self) -> Array:
        return PERSISTENCE * self.gap - MOMENTUM * self.last_gain - CATCH_UP * self.slowness


class Prediction(NamedTuple):
    """The gaps at the rung above."""

    mean: Array
    covariance: Array


class StepModel:
    """The posterior, given some steps that were taken and the gaps in which they ended."""

    def __init__(self, taken: Steps, gaps_above: Array) -> None:
        self._taken = taken
        self._surprises = gaps_above - taken.expected_gap()
        self._trends = _trends(taken, taken)
        self._effects = _effects(taken, taken)
        self._effect_size, self._luck = min(product(EFFECT_SIZES, LUCK_SIZES), key=self._misfit)
        self._factor = self._factorised(self._effect_size, self._luck)
        self._alpha = cho_solve(self._factor, self._surprises)

    def predict(self, steps: Steps) -> Prediction:
        """Where candidates that all leave the same rung will end."""
        # Only promising candidates climb, and what they show of b must not carry the hopeless ones past them.
        widest_gap = self._taken.gap[self._taken.step == steps.step[0]].max(initial=0)
        within = steps._replace(gap=np.minimum(steps.gap, widest_gap))
        across = _trends(self._taken, within) + self._effect_size**2 * _effects(self._taken, within)
        mean = steps.expected_gap() + self._alpha @ across

        whitened = solve_triangular(self._factor[0], across, lower=True)
        prior = _trends(within, within) + self._effect_size**2 * _effects(within, within)
        beyond = (PERSISTENCE_DEVIATION * (steps.gap - within.gap)) ** 2
        return Prediction(mean, prior - whitened.T @ whitened + np.diag(beyond + self._luck**2))

    def _factorised(self, effect_size: float, luck: float) -> tuple[Array, bool]:
        covariance = self._trends + effect_size**2 * self._effects + luck**2 * np.eye(len(self._surprises))
        return cho_factor(covariance, lower=True, check_finite=False)

    def _misfit(self, sizes: tuple[float, float]) -> float:
        """The negative log posterior of an effect size and a size of luck."""
        factor = self._factorised(*sizes)
        of_the_data = self._surprises @ cho_solve(factor, self._surprises) / 2 + np.log(factor[0].diagonal()).sum()
        return of_the_data + (np.log(np.divide(sizes, (USUAL_EFFECT, USUAL_LUCK))) ** 2).sum() / 2


def _trends(a: Steps, b: Steps) -> Array:
    """The covariance that the levels and the three slopes give."""
    is_same_step = a.step[:, None] == b.step
    of_the_step = LEVEL_DEVIATION**2 + PERSISTENCE_DEVIATION**2 * np.outer(a.gap, b.gap)
    momentum = MOMENTUM_DEVIATION**2 * np.outer(a.last_gain, b.last_gain)
    return is_same_step * of_the_step + momentum + CATCH_UP_DEVIATION**2 * np.outer(a.slowness, b.slowness)


def _effects(a: Steps, b: Steps) -> Array:
    """The covariance of f at size 1: a slope for each feature, and a smooth part for all else."""
    products = a.features @ b.features.T
    squared_distances = (a.features**2).sum(1)[:, None] + (b.features**2).sum(1) - 2 * products
    smooth = np.exp(-squared_distances / (2 * LENGTH_SCALE**2))
    return np.where(a.step[:, None] == b.step, 1, SHARED) * (products + smooth)
