"""One search's scores as people read them, each rounded to its error."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean, stdev

from nightloop.config.constraints import figure
from nightloop.rounding import format_estimate, format_score, format_with_error
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import FRESH_SEEDS, Trial
from nightloop.runs.views.leaderboard import Row, Standing, row_of


def trial_noise(history: History) -> float | None:
    """The standard deviation of the champion's trials, to which a single score is rounded. It may not be known yet."""
    champion = history.champion()
    scores = history.scores(champion.id) if champion else []
    if len(scores) < FRESH_SEEDS:
        return None
    return stdev(scores)


def at_rung(history: History, budget: float | None) -> str:
    """Name a budget as it follows a score, as in ` at 8m`. Only a ladder has need of that."""
    if history.final_budget and budget:
        return f" at {history.describe_budget(budget)}"
    return ""


def rows_by_rung(history: History, rows: Iterable[Row]) -> dict[float | None, list[Row]]:
    """Split a leaderboard into the rows that may be ranked together. Without a ladder they are all under None."""
    groups: dict[float | None, list[Row]] = defaultdict(list)
    for row in rows:
        groups[row.budget if history.final_budget else None].append(row)
    return dict(groups)


def has_rank(row: Row) -> bool:
    """Whether a row may be compared with the others of its own rung."""
    return row.standing.is_ranked or row.standing is Standing.OTHER_BUDGET


def rung_heading(history: History, budget: float) -> str:
    if history.is_final(budget):
        return f"At {history.describe_budget(budget)}, the final budget"
    return f"At {history.describe_budget(budget)}, with no score at the final budget"


def format_gap(gap: float, row: Row) -> str:
    """Write the distance of a row's score from a fixed number. It has the row's error."""
    if row.interval and row.interval[1] > row.score:
        return format_with_error(gap, row.interval[1] - row.score)
    return f"{gap:.3g}"


class ScoreWriter:
    """Writes the scores of a history that does not change meanwhile."""

    def __init__(self, history: History) -> None:
        self._history = history
        self.noise = trial_noise(history)
        champion = history.champion()
        self._champion = row_of(history, champion) if champion else None
        trials = history.comparable_trials(champion.id) if champion else []
        self._champions_measures = [history.measures(trial) for trial in trials if trial.sound]

    def of_row(self, row: Row) -> str:
        return format_estimate(row.score, row.interval, noise=self.noise)

    def marked(self, row: Row) -> str:
        """Write a row's score and, if it cannot be compared with the others, the reason."""
        score = self.of_row(row) + at_rung(self._history, row.budget)
        return score if has_rank(row) else f"{score} ({row.standing})"

    def of_trial(self, trial: Trial) -> str:
        """Write a trial's score or, if it has none, its state."""
        if trial.score is None:
            return trial.state.value
        score = format_score(trial.score, noise=self.noise)
        return f"{score} starved" if trial.starved else score

    def difference(self, amount: float) -> str:
        """Write a difference that has no interval, with its sign."""
        if self.noise:
            return format_score(amount, sign="+", noise=self.noise)
        return f"{amount:+.4f}" if 1e-3 <= abs(amount) < 1e4 else f"{amount:+.2g}"

    def of_metric(self, name: str, value: float) -> str:
        """Write another metric, rounded to its own noise in the champion's trials if it has any."""
        seen = [measures[name] for measures in self._champions_measures if name in measures]
        if len(seen) < FRESH_SEEDS or len(set(seen)) == 1:
            return figure(value)
        return format_score(value, noise=stdev(seen))

    def of_metrics(self, metrics: Mapping[str, float]) -> str:
        return ", ".join(f"{name} {self.of_metric(name, value)}" for name, value in metrics.items())

    def row_from_parent(self, row: Row) -> str:
        """Write by how much a row's score differs from its parent's. It is empty unless the two are alike.

        If the parent has not run at the row's rung, the two are compared at another, which is named.
        """
        if not self._is_current(row):
            return ""
        if difference := self._from_parent(row.candidate, row.score, row.budget):
            return difference
        for budget in reversed(self._history.rungs):
            scores = self._history.at(budget).scores(row.candidate)
            if scores and (difference := self._from_parent(row.candidate, fmean(scores), budget)):
                return difference + at_rung(self._history, budget)
        return ""

    def trial_from_parent(self, trial: Trial) -> str:
        if trial.score is None or not (trial.sound and self._history.is_current(trial)):
            return ""
        return self._from_parent(trial.candidate, trial.score, trial.budget)

    def _is_current(self, row: Row) -> bool:
        return self._history.at(row.budget).loss(row.candidate) is not None

    def _from_parent(self, candidate: str, score: float, budget: float | None) -> str:
        history = self._history
        parent = history.candidates[candidate].parent or ""
        parents_loss = history.at(budget).loss(parent)
        if parents_loss is None:
            return ""
        champion = self._champion
        if champion and champion.candidate == parent and history.is_final(budget):
            return self.difference(score - champion.score)  # its figure leaves out the trials that chose it
        return self.difference(score - history.objective.loss(parents_loss))
