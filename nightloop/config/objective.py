"""The number that a search ranks by, and the constraints on its other metrics."""

from dataclasses import dataclass

from nightloop.config.constraints import Constraint


@dataclass(frozen=True, kw_only=True)
class Objective:
    """A metric and its direction. The ledger stores these fields by their names."""

    metric: str = "bits/byte"
    maximize: bool = False
    self_reported: bool = False
    """The score is what the user's program said, and nightloop has not measured it."""
    exact: bool = False
    """The user has declared that no seed changes a score."""
    constraints: tuple[Constraint, ...] = ()

    @property
    def required_metrics(self) -> list[str]:
        """Those that a trial has to report. A constraint may also name what is known of every trial."""
        known = [self.metric, "seconds"]
        if not self.self_reported:
            known.append("tokens_per_second")
        return [bound.metric for bound in self.constraints if bound.metric not in known]

    @property
    def bounds_the_memory(self) -> bool:
        """Whether a language model's parameters have a bound, towards which the entries of its memory then count."""
        return not self.self_reported and any(bound.metric == "parameters" for bound in self.constraints)

    def loss(self, score: float) -> float:
        """Return the score with the sign that makes lower better."""
        return -score if self.maximize else score
