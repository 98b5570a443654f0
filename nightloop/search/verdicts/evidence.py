"""How strongly paired scores speak for a challenger.

The measure is the likelihood ratio of the one-sided t statistic. For an equal challenger it is a martingale of mean 1,
so however long the test goes on, it reaches 1/α with probability at most α (Ville's inequality).

The plain t statistic spends its first pairs on learning the noise. The *moderated* one begins with what other trials
have shown of it, as if it had seen a few pairs already. That is a prior on the variance of the gains, and a wide one:
with four degrees of freedom, nine in ten standard deviations lie between 0.65 and 2.4 times the expected one.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

FALSE_PROMOTIONS = 0.05
"""The most that the chance may be that a champion is ever replaced by a challenger that is only its equal."""
EFFECTS = {1.5: 0.35, 2.5: 0.25, 6.0: 0.4}
"""The gains that the test looks for, in standard deviations of a pair's difference, with their weights."""
MODERATED_EFFECTS = {1.3: 0.2, 2.2: 0.8}
"""The same with a prior. A challenger that looks far ahead gets none, so no weight is spent on huge gains."""
LARGEST_EFFECT = 7.0
PLAIN_SHARE = 0.1
"""The weight of the plain t statistic, which still finds a gain between two candidates far steadier than the rest."""
OUTSIZED_GAIN = 5.0
"""A gain of so many times the prior's deviation suggests a far noisier challenger, whom the prior must not help."""
_RADII = np.linspace(0.025, 40, 800)
"""The grid on which the chi distribution is integrated."""


class Prior(NamedTuple):
    """The standard deviation that a gain is expected to have, and as how many pairs that expectation counts."""

    deviation: float = 0.0
    degrees: int = 0


NO_PRIOR = Prior()


def evidence(gains: Sequence[float], prior: Prior = NO_PRIOR) -> float:
    """How many times likelier these gains are from a challenger that is better than from one that is equal."""
    if not gains:
        return 1.0
    if not any(gains):
        return 0.0  # equal scores on every seed
    plain = _over_effects(gains, NO_PRIOR, EFFECTS)
    if not prior.degrees:
        return plain
    mixed = PLAIN_SHARE * plain + (1 - PLAIN_SHARE) * _over_effects(gains, prior, MODERATED_EFFECTS)
    if max(gains) > OUTSIZED_GAIN * prior.deviation:
        return min(mixed, plain)  # less evidence is always safe
    return mixed


def _over_effects(gains: Sequence[float], prior: Prior, effects: dict[float, float]) -> float:
    length = math.hypot(*gains, math.sqrt(prior.degrees) * prior.deviation)
    agreement = sum(gains) / length
    pairs = len(gains)
    degrees = pairs + prior.degrees
    return sum(weight * _likelihood_ratio(agreement, pairs, degrees, effect) for effect, weight in effects.items())


def _likelihood_ratio(agreement: float, pairs: int, degrees: int, effect: float) -> float:
    """The ratio for one effect δ over n pairs, with the unknown scale integrated out.

    It is exp(-n·δ²/2) · E[exp(δ·agreement·R)], for R chi-distributed on so many degrees of freedom.
    """
    log_norm = (degrees / 2 - 1) * math.log(2) + math.lgamma(degrees / 2)
    log_chi = (degrees - 1) * np.log(_RADII) - _RADII**2 / 2 - log_norm
    integrand = np.exp(log_chi + effect * agreement * _RADII - pairs * effect**2 / 2)
    return float(integrand.sum() * (_RADII[1] - _RADII[0]))


def needed(test: int) -> float:
    """The evidence that a champion's `test`-th challenger needs to win.

    An equal challenger reaches it with chance at most 1/needed, and these chances add up to FALSE_PROMOTIONS.
    """
    return test * (test + 1) / FALSE_PROMOTIONS


def pairs_to_win(effect: float, test: int) -> float:
    """About how many pairs show an effect. Each after the first multiplies the evidence by √(1 + effect²).

    That holds only up to about the largest effect that the test looks for.
    """
    growth = math.hypot(1, min(effect, LARGEST_EFFECT))
    if effect <= 0 or growth == 1:
        return math.inf
    return 1 + math.log(needed(test)) / math.log(growth)
