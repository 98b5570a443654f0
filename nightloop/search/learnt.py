"""What a search has learnt of its parameters, in sentences: which are best at a bound, and which hardly matter.

A Gaussian process is fitted to the history, and each parameter is swept in turn while the others keep their best
values.
"""

from typing import NamedTuple

import numpy as np

from nightloop.config.space import Choices, Range, Space, is_number
from nightloop.runs.ledger.history import History
from nightloop.search.model.encoding import Array, Encoding
from nightloop.search.model.gaussian_process import GaussianProcess, one_thread
from nightloop.search.model.kernel import Kernel

BEST_KEPT = 80
LATEST_KEPT = 48
LEAST_CANDIDATES = 12
FITS = 3
"""A fit takes only a few steps, and this one starts from nothing."""
SWEEP_POINTS = 9
MOST_CHOICES = 64
"""A longer list is not swept."""
SURE = 2.0
"""In standard deviations."""
FLAT = 0.3
"""A change of the score by less than this many standard deviations of the candidates' scores hardly matters."""
LEAST_SPAN = 0.7
"""A parameter is called flat only if the values that were tried span this share of its range."""
NEAR_A_BOUND = 0.03
"""As a share of the range."""


class _Sweep(NamedTuple):
    """How the warped loss changes from that of the best candidate, as one parameter goes from least to greatest."""

    changes: Array
    deviations: Array
    position: float
    """How far along the sweep the best candidate lies, from 0 to 1."""
    span: float
    """The share of the sweep that the tried values span."""

    @property
    def is_flat(self) -> bool:
        return bool(self.span > LEAST_SPAN and np.abs(self.changes).max() < FLAT)

    def is_best_at(self, end: int) -> bool:
        """Whether the best value is the first, for an `end` of 0, or the last, for 1."""
        middle = len(self.changes) // 2
        is_lowest_there = self.changes.argmin() == end * (len(self.changes) - 1)
        is_worse_inside = self.changes[middle] > SURE * self.deviations[middle]
        return bool(abs(self.position - end) < NEAR_A_BOUND and is_lowest_there and is_worse_inside)


def learnt(history: History, space: Space) -> list[str]:
    """At most one sentence for each parameter, in the order of the space."""
    with one_thread():
        sweeps = _sweeps(history, space)
    sentences = (_sentence(name, space[name], sweep) for name, sweep in sweeps.items())
    return [sentence for sentence in sentences if sentence]


def _sentence(name: str, dimension: Range | Choices, sweep: _Sweep) -> str | None:
    if sweep.is_flat:
        return f"{name} has hardly changed the score."
    if isinstance(dimension, Range):
        low, high = dimension.low, dimension.high
    elif all(map(is_number, dimension.domain)):
        low, high = min(dimension.domain), max(dimension.domain)
    else:
        return None
    if sweep.is_best_at(0):
        return f"{name} is best at its lower bound, {low}."
    if sweep.is_best_at(1):
        return f"{name} is best at its upper bound, {high}."
    return None


def _sweeps(history: History, space: Space) -> dict[str, _Sweep]:
    """The sweep of each parameter that the best feasible candidate has, if there is enough to go by."""
    kept = history.best_and_latest(BEST_KEPT, LATEST_KEPT)
    scored = [candidate for candidate in kept if history.loss(candidate.id) is not None]
    is_infeasible = [history.is_infeasible(candidate.id) for candidate in scored]
    if not space or len(scored) < LEAST_CANDIDATES or all(is_infeasible):
        return {}

    encoding = Encoding(space)
    coordinates = np.array([encoding.coordinates(candidate.params) for candidate in scored], float)
    settings = sorted({candidate.setting_id for candidate in scored})
    memberships = np.array([[candidate.setting_id == setting for setting in settings] for candidate in scored], float)
    kernel = Kernel(encoding, settings)
    process = GaussianProcess(
        kernel,
        kernel.points(np.hstack([encoding.to_features(coordinates), memberships])),
        np.array([history.loss(candidate.id) for candidate in scored]),
        seeds=np.array([len(history.scores(candidate.id)) for candidate in scored], float),
        fit={},
    )
    for _ in range(FITS):
        process.refit()
    best = np.lexsort((process.fitted, np.array(is_infeasible)))[0]

    sweeps = {}
    for column, (name, dimension) in enumerate(space.items()):
        steps = _steps(dimension)
        own = coordinates[best, column]
        if np.isnan(own) or not 1 < len(steps) <= MOST_CHOICES:
            continue
        rows = np.tile(coordinates[best], (1 + len(steps), 1))  # the first stays the best candidate's own
        rows[1:, column] = steps
        features = np.hstack([encoding.to_features(rows), np.tile(memberships[best], (len(rows), 1))])
        means, covariance = process.joint(kernel.points(features))
        variances = covariance.diagonal()[1:] + covariance[0, 0] - 2 * covariance[0, 1:]
        position = own if isinstance(dimension, Range) else steps.index(own) / (len(steps) - 1)
        tried = coordinates[:, column]
        sweeps[name] = _Sweep(
            changes=means[1:] - means[0],
            deviations=np.sqrt(np.maximum(variances, 0)),
            position=position,
            span=(np.nanmax(tried) - np.nanmin(tried)) / max(steps),
        )
    return sweeps


def _steps(dimension: Range | Choices) -> list[float]:
    """The coordinates that a sweep takes. Numbers go from the least to the greatest."""
    if isinstance(dimension, Range):
        return np.linspace(0, 1, SWEEP_POINTS).tolist() if dimension.high > dimension.low else []
    if all(map(is_number, dimension.domain)):
        return np.argsort(dimension.domain).tolist()
    return list(range(dimension.size))
