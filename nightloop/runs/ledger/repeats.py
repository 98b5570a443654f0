"""What the reruns of some of a command's candidates say of the others: whether any seed changes their score."""

from collections import defaultdict
from collections.abc import Sequence

from nightloop.runs.ledger.records import Candidate


class Repeats:
    """What reruns have shown of each version of a command's code, on any rung."""

    def __init__(self) -> None:
        self._scores: dict[str, set[float]] = defaultdict(set)
        """By the id of the code: each score that one of its candidates got again and again."""
        self._branches: set[tuple[str, ...]] = set()
        """The branches of the space in which those candidates lie."""
        self._noisy_code: set[str] = set()
        """The ids of the code of which some candidate got two different scores on one rung."""

    def take_in(self, candidate: Candidate, scores: Sequence[float], has_failed: bool) -> None:
        """Learn from a candidate's scores on one rung."""
        if len(set(scores)) > 1:
            self._noisy_code.add(candidate.setting_id)
        elif len(scores) > 1 and not has_failed:
            self._scores[candidate.setting_id].add(scores[0])
            self._branches.add(_branch(candidate))

    def speak_for(self, candidate: Candidate) -> bool:
        """Whether the reruns so far show that this candidate would get its score again.

        One candidate does not speak for its code, as it may be at chance on every seed. Two that differ do, and
        two equal scores of each are then enough. They do not speak for another branch, such as another kind of model.
        """
        if _branch(candidate) not in self._branches:
            return False
        code = candidate.setting_id
        return len(self._scores[code]) > 1 and code not in self._noisy_code


def _branch(candidate: Candidate) -> tuple[str, ...]:
    """A candidate's code and the names of its parameters, which differ where the space has conditions."""
    return (candidate.setting_id, *sorted(candidate.params))
