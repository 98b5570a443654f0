"""A list of candidates that stays in order as results come in."""

from bisect import bisect_left, insort
from typing import NamedTuple


class RankKey(NamedTuple):
    """What candidates are sorted by, the most important part first. Lower is better in each."""

    input_age: int
    """The version of the inputs, negated so that the newest comes first."""
    infeasible: bool
    failed_a_seed: bool
    """Leaving out a seed that diverged would flatter the mean, so such a candidate ranks after all others."""
    mean_loss: float
    first_trial: int


class Ranking:
    """Candidates' ids, kept in the order of their keys. No two keys are equal, as each names a trial."""

    def __init__(self) -> None:
        self.keys: dict[str, RankKey] = {}
        self.order: list[str] = []

    def put(self, candidate: str, key: RankKey) -> None:
        """Add a candidate, or move it to the place of its new key."""
        self.drop(candidate)
        self.keys[candidate] = key
        insort(self.order, candidate, key=self.keys.__getitem__)

    def drop(self, candidate: str) -> None:
        """Remove a candidate, if it is there."""
        if candidate not in self.keys:
            return
        place = bisect_left(self.order, self.keys[candidate], key=self.keys.__getitem__)
        del self.order[place]
        del self.keys[candidate]
