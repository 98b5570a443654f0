"""The surrogate: Gaussian processes that have learnt from the search's history, and rate designs without a trial.

One predicts the loss. Others predict whether a trial fails, what it costs, and each metric that `task.constraints`
bounds.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr as log_normal_cdf

from nightloop.config.constraints import SIZE_METRICS, Constraint
from nightloop.runs.ledger.records import Candidate
from nightloop.search.design import Design
from nightloop.search.model.encoding import Array
from nightloop.search.model.gaussian_process import GaussianProcess, log_expected_improvement, one_thread
from nightloop.search.model.kernel import Points
from nightloop.search.model.warp import BENDS, STRAIGHT
from nightloop.search.proposal import Situation
from nightloop.search.proposers.costs import COST_AVERSION, counts_costs, seconds_of
from nightloop.search.proposers.layout import Layout
from nightloop.search.proposers.observations import Observation, observe

REFIT_GROWTH = 1.1
REFIT_TRIALS = 96
"""The hyperparameters are fitted again once the search has grown by that factor, or by so many trials."""
LOSS = "logs"
FAILURE = "failure"
COST = "seconds"
"""The keys under which these processes' hyperparameters are stored."""
RECENT_TRIALS = 8
"""The chance not to fail is squared once for each failure among so many trials, and once more.

A failure leaves the loss unknown, so a region that fails would otherwise never cease to tempt.
"""
LIKELY = math.log(0.25)
"""A design whose log chance is less sets no level for others to beat."""
BOLDNESS = 1.25
"""A factor on the standard deviations. With fitted hyperparameters, a process is surer than it has reason to be."""
BOLDNESS_ON_A_LADDER = 3.0
"""The factor for a script's short trials. They are many, and their last digits tell nothing of the final budget."""
UNEQUAL_COSTS = math.log(1.5)
"""What trials cost is learnt only if the logarithms of their lengths are further apart than this."""


class _Bounded(NamedTuple):
    """A metric whose mean has to lie between two bounds, either of which may be infinite."""

    process: GaussianProcess
    low: float
    high: float

    def log_chance(self, points: Points) -> Array:
        """The logarithm of the chance that it does at each point."""
        mean, variance = self.process.predict(points)
        deviation = np.sqrt(variance)
        low, high = self.process.warp(np.array([self.low, self.high]))
        # Taking the two bounds as independent is close enough, and does not underflow.
        return log_normal_cdf((high - mean) / deviation) + log_normal_cdf((mean - low) / deviation)


class _Failures(NamedTuple):
    """Where trials fail, as a process that has learnt 1 for a failure and 0 for a score."""

    process: GaussianProcess
    aversion: float

    def log_chance(self, points: Points) -> Array:
        """The logarithm of the chance that a trial at each point does not fail, times the aversion."""
        mean, variance = self.process.predict(points)
        halfway = self.process.warp(np.array(0.5))
        return self.aversion * log_normal_cdf((halfway - mean) / np.sqrt(variance + self.process.noise))


class _Costs(NamedTuple):
    """How long trials take, as a process that has learnt the logarithm of that."""

    process: GaussianProcess
    deviation: float
    """That of the logarithms, which the process has standardised."""

    def log_seconds(self, points: Points) -> Array:
        """At each point, up to a constant."""
        mean, _ = self.process.predict(points)
        return self.deviation * mean


class Surrogate:
    """A model of the loss of any design, once there is a score. Building one may add to `situation.state_updates`."""

    layout: Layout
    observations: list[Observation]
    best_first: list[Observation]
    """The observations that have a score, by the surrogate's own estimate. The infeasible are last."""

    def __init__(self, situation: Situation, focus: Sequence[Candidate] = ()) -> None:
        """Given a `focus`, only those candidates lead, and a design improves if it beats the best of them."""
        self._situation = situation
        self._focus = focus
        self.observations, self._pending = observe(situation, also=focus)
        self.layout = Layout(situation, self.observations, self._pending)
        self._fits = dict(situation.state.get("surrogate") or {"trials": 0})
        trials = len(situation.history.trials) + len(situation.history.imported)
        self._is_fit_due = trials >= min(REFIT_GROWTH * self._fits["trials"], self._fits["trials"] + REFIT_TRIALS)
        if self._is_fit_due:
            self._fits["trials"] = trials

        scored = [seen for seen in self.observations if seen.losses]
        self._process = self._learn(LOSS, [seen.losses for seen in self.observations])
        self._bounded = self._learn_constraints()
        self._risks: list[_Bounded | _Failures] = list(self._bounded)
        if any(seen.failed for seen in self.observations):
            self._risks.append(self._learn_failures())
        self._costs = self._learn_costs() if counts_costs(situation) else None
        has_cheap_points = situation.config.budget.is_ladder and not situation.history.traits.edits_settings
        self._boldness = BOLDNESS_ON_A_LADDER if has_cheap_points else BOLDNESS
        champion = situation.history.champion()
        self._is_exact = champion is not None and situation.history.repeats(champion.id)
        estimates = self._process.y if self._is_exact else self._process.fitted
        order = np.lexsort((estimates, np.array([not seen.feasible for seen in scored])))
        if focus:
            order = order[[scored[index].candidate in focus for index in order]]
        self.best_first = [scored[index] for index in order]
        self._estimates = estimates[order]

    @cached_property
    def leaders(self) -> list[Candidate]:
        """The candidates that it has learnt from, best first. Those that failed are left out if possible."""
        own = [seen for seen in self.best_first if seen.candidate]
        usable = [seen for seen in own if not seen.failed] or own
        return [seen.candidate for seen in usable if seen.candidate]

    def rate(self, designs: Sequence[Design]) -> list[float]:
        """Each design's acquisition, less λ times its description length, as in the exact walk."""
        lengths = np.array([design.length for design in designs])
        node_cost = self._situation.config.search.node_cost
        return (self.acquisition(self.layout.points(designs)) - node_cost * lengths).tolist()

    def acquisition(self, points: Points) -> Array:
        """The logarithm of each point's expected improvement, times its chance to be feasible and not to fail."""
        process, best = self._outlook
        mean, variance = process.predict(points)
        if self._is_exact:  # what the fit calls noise is then a roughness, from which a new point may gain
            variance += process.noise
        log_gain = log_expected_improvement(best, mean, self._boldness * np.sqrt(variance))
        if self._costs:
            log_gain -= COST_AVERSION * self._costs.log_seconds(points)
        return log_gain + _log_chance(self._risks, points)

    @cached_property
    def _outlook(self) -> tuple[GaussianProcess, float]:
        """The process once the failures and the trials in flight are allowed for, and the y that is to be beaten."""
        process = self._process
        best = self._to_be_beaten()

        if unscored := [row for row, seen in enumerate(self.observations) if not seen.losses]:
            points = self.layout.observed.take(unscored)
            mean, variance = process.predict(points)
            # Taking a failure as the worst of losses would also condemn its neighbours, which are often the best.
            process = process.supposing(points, np.maximum(mean, best) + np.sqrt(variance))

        if self._pending:  # each is taken to score as expected, so that nothing near it is worth a trial
            points = self.layout.points(self._pending)
            mean, _ = process.predict(points)
            process = process.supposing(points, mean)
            if not self._focus:
                likely_to_count = _log_chance(self._risks, points) > LIKELY
                best = mean[likely_to_count].min(initial=best)
        return process, best

    def _to_be_beaten(self) -> float:
        """The estimate of the best candidate that could win, and that did not keep the constraints by mere luck."""
        is_likely_feasible = np.ones(len(self.best_first), bool)
        if self._bounded:
            points = self.layout.points([seen.design for seen in self.best_first])
            is_likely_feasible = _log_chance(self._bounded, points) > LIKELY
        for seen, estimate, is_likely in zip(self.best_first, self._estimates, is_likely_feasible, strict=True):
            if seen.could_win and is_likely:
                return estimate
        if self.best_first[0].feasible and is_likely_feasible[0]:
            return self._estimates[0]
        return self._estimates.max()  # any feasible design would be a gain

    def _learn_constraints(self) -> list[_Bounded]:
        bounded = []
        for constraint in _constraints_to_learn(self._situation):
            values = [seen.measures.get(constraint.metric) for seen in self.observations]
            samples = [[] if value is None else [value] for value in values]
            if any(samples):
                bounded.append(_Bounded(self._learn(f"metric {constraint.metric}", samples), *constraint.allowed))
        return bounded

    def _learn_failures(self) -> _Failures:
        process = self._learn(FAILURE, [[float(seen.failed)] for seen in self.observations], bends=[STRAIGHT])
        recent = islice(reversed(self._situation.history.trials.values()), RECENT_TRIALS)
        recent_failures = [trial for trial in recent if trial.at_fault]
        return _Failures(process, aversion=2 ** (1 + len(recent_failures)))

    def _learn_costs(self) -> _Costs | None:
        history = self._situation.history
        samples = [
            [math.log(seconds_of(history, seen.candidate))] if seen.candidate and seen.losses else []
            for seen in self.observations
        ]
        known = [value for sample in samples for value in sample]
        if not known or np.ptp(known) < UNEQUAL_COSTS:
            return None
        return _Costs(self._learn(COST, samples, bends=[STRAIGHT]), deviation=float(np.std(known)))

    def _learn(self, key: str, samples: Sequence[Sequence[float]], bends: Sequence[float] = BENDS) -> GaussianProcess:
        """The process of a quantity, given each observation's values of it. It is fitted anew if that is due."""
        rows = [row for row, sample in enumerate(samples) if sample]
        process = GaussianProcess(
            self.layout.kernel,
            self.layout.observed.take(rows),
            np.array([math.fsum(samples[row]) / len(samples[row]) for row in rows]),
            seeds=np.array([len(samples[row]) for row in rows], float),
            fit=self._fits.get(key, {}),
        )
        if self._is_fit_due or key not in self._fits:
            self._fits[key] = process.refit(bends)
            self._situation.state_updates["surrogate"] = self._fits
        return process


def surrogate_of(situation: Situation) -> Surrogate:
    """The surrogate of this turn, which is built when it is first asked for."""
    if "surrogate" not in situation.memo:
        with one_thread():
            situation.memo["surrogate"] = Surrogate(situation)
    return situation.memo["surrogate"]


def _log_chance(risks: Sequence[_Bounded | _Failures], points: Points) -> Array:
    """The logarithm of the chance that each point escapes all these risks."""
    return sum((risk.log_chance(points) for risk in risks), np.zeros(len(points.features)))


def _constraints_to_learn(situation: Situation) -> list[Constraint]:
    """The constraints that only a trial can check. The walk works out the size of a setting beforehand."""
    history = situation.history
    known = SIZE_METRICS if history.traits.edits_settings else ()
    return [constraint for constraint in history.objective.constraints if constraint.metric not in known]
