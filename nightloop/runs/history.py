"""Every candidate and trial of a search, in memory, with the ranking that follows from them."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import fmean

from nightloop.errors import InputError
from nightloop.runs.records import Candidate, State, Trial


class History:
    def __init__(self, candidates: Iterable[Candidate] = (), trials: Iterable[Trial] = ()) -> None:
        self.candidates = {candidate.id: candidate for candidate in candidates}
        self.trials: dict[int, Trial] = {}
        self.counts: Counter[State] = Counter()
        self._ids_of: dict[str, list[int]] = defaultdict(list)
        self._rank_keys: dict[str, tuple[bool, float, int]] = {}
        for trial in trials:
            self.put(trial)

    def put(self, trial: Trial) -> None:
        """Add a trial, or replace it by its next state."""
        if earlier := self.trials.get(trial.id):
            self.counts[earlier.state] -= 1
        else:
            self._ids_of[trial.candidate].append(trial.id)
        self.counts[trial.state] += 1
        self.trials[trial.id] = trial
        if scores := self.scores(trial.candidate):
            own = self.trials_of(trial.candidate)
            # Dropping a seed that diverged would flatter the mean, so such a candidate ranks after all others.
            self._rank_keys[trial.candidate] = (any(t.at_fault for t in own), fmean(scores), own[0].id)

    @property
    def finished(self) -> int:
        return sum(count for state, count in self.counts.items() if state.finished)

    def trials_of(self, candidate: str) -> list[Trial]:
        return [self.trials[number] for number in self._ids_of.get(candidate, ())]

    def scores(self, candidate: str) -> list[float]:
        return [trial.score for trial in self.trials_of(candidate) if trial.score is not None]

    def mean(self, candidate: str) -> float | None:
        return self._rank_keys[candidate][1] if candidate in self._rank_keys else None

    def ranked(self) -> list[Candidate]:
        """The candidates that have a score, lowest mean first."""
        return [self.candidates[key] for key in sorted(self._rank_keys, key=self._rank_keys.__getitem__)]

    def leader(self) -> Candidate | None:
        best = min(self._rank_keys, key=self._rank_keys.__getitem__, default=None)
        return self.candidates[best] if best else None

    def lineage(self, candidate: Candidate) -> list[Candidate]:
        """From the start candidate down to this one."""
        line = [candidate]
        while parent := line[-1].parent:
            line.append(self.candidates[parent])
        return line[::-1]

    def matching(self, text: str) -> list[Candidate]:
        """The candidates that `text` could mean: `champion`, a name, or an id or the start of one."""
        wanted, everyone = text.lower(), self.candidates.values()
        if wanted == "champion" and (leader := self.leader()):
            return [leader]
        named = [candidate for candidate in everyone if candidate.name.lower() == wanted]
        return named or [candidate for candidate in everyone if candidate.id.startswith(wanted)]

    def find(self, text: str) -> Candidate:
        matches = self.matching(text)
        if len(matches) > 1:
            raise InputError(f"{text!r} could be {matches[0].id} or {matches[1].id}. Give more of the id.")
        if not matches:
            raise InputError(f"This search has no candidate {text!r}. See `nightloop trials` for their ids.")
        return matches[0]
