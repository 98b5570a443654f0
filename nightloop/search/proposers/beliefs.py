"""What the surrogate believes of the candidates that have run. It chooses who is tested, and never who wins."""

import math
from statistics import NormalDist
from typing import NamedTuple

from nightloop.runs.ledger.records import Candidate
from nightloop.search.proposal import Situation
from nightloop.search.proposers.surrogate import Surrogate, surrogate_of


class Estimate(NamedTuple):
    """A normal belief about a quantity, in units of the loss."""

    mean: float
    deviation: float

    @property
    def chance_positive(self) -> float:
        if self.deviation == 0:
            return 1.0 if self.mean > 0 else 0.0
        return NormalDist().cdf(self.mean / self.deviation)


class Beliefs:
    """Estimates of the candidates' true losses, in which a lucky score is tempered by those of its neighbours."""

    def __init__(self, surrogate: Surrogate) -> None:
        self._surrogate = surrogate

    @property
    def ranked(self) -> list[Candidate]:
        """The feasible candidates that have a comparable score and no failure, best first."""
        return self._surrogate.contenders

    @property
    def noise(self) -> float:
        """The standard deviation of one trial of a leading candidate, with whatever the model cannot explain."""
        return self._surrogate.noise

    def loss(self, candidate: Candidate) -> Estimate:
        means, covariance = self._surrogate.losses([candidate])
        return Estimate(float(means[0]), math.sqrt(max(covariance[0, 0], 0)))

    def lead(self, challenger: Candidate, champion: Candidate) -> Estimate:
        """How much better the challenger is. Alike candidates' errors cancel, so this is surer than either loss."""
        means, covariance = self._surrogate.losses([challenger, champion])
        variance = covariance[0, 0] + covariance[1, 1] - 2 * covariance[0, 1]
        return Estimate(float(means[1] - means[0]), math.sqrt(max(variance, 0)))


def beliefs(situation: Situation) -> Beliefs | None:
    """The beliefs at this turn. There are none until a candidate has a score, or in a search that has no designs."""
    if situation.moves is None or situation.history.leader() is None:
        return None
    return Beliefs(surrogate_of(situation))
