"""What the leaderboard says of each candidate, in the tags and the metrics of its MLflow run."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from nightloop.rounding import format_estimate
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Candidate, Role, Trial
from nightloop.runs.mirror.names import MEAN, STANDING_TAG, UNRANKED_MEAN, as_tags, free_keys, key_at_rung, legal_key
from nightloop.runs.mirror.store import FAILED, FINISHED, KILLED, NAME_TAG, RUNNING
from nightloop.runs.views.leaderboard import Row, Standing, leaderboard

CHAMPION_MARK = "★ "
UNTESTED = "untested"
COMPARED = "compared"
_FIGURES = (MEAN, UNRANKED_MEAN, "low", "high", "seeds", "failed_seeds", "tokens_per_second")
_NOT_COMPARABLE = (Standing.OTHER_HARDWARE, Standing.OUTDATED, Standing.STARVED)


@dataclass(frozen=True, kw_only=True)
class Summary:
    """A candidate as it stands. While this is equal to the last, none of its runs needs a change."""

    candidate: Candidate
    trials: list[Trial]
    """Those that have a run: the finished ones, and the running ones that are shown."""
    status: str
    tags: dict[str, str | None]
    figures: dict[str, float]
    final_budget: float | None

    @property
    def standing(self) -> str | None:
        return self.tags[STANDING_TAG]

    def ours_among(self, metrics: Iterable[str]) -> list[str]:
        """Those of its run's metrics that may have been its figures once. The user has logged any other."""
        reported = {legal_key(name).rstrip("_") for trial in self.trials for name in trial.metrics}
        return [
            key
            for key in metrics
            if key in _FIGURES or key.startswith(f"{MEAN}_at_") or key.rstrip("_") in reported  # see `free_keys`
        ]


def summaries(history: History, shown_running: Collection[int]) -> list[Summary]:
    """List the candidates that have a run, in the leaderboard's order, and last those that have no score.

    One whose first trial is still running comes right after the first, where it will be seen.
    """
    rows = {row.candidate: row for row in leaderboard(history)}
    in_order = []
    newcomers = []
    for key in {**rows, **history.candidates}:
        trials = [trial for trial in history.trials_of(key) if trial.state.finished or trial.id in shown_running]
        if not trials:
            continue
        summary = _summary(history, history.candidates[key], trials, rows.get(key))
        if summary.status == RUNNING and key not in rows:
            newcomers.append(summary)
        else:
            in_order.append(summary)
    return [*in_order[:1], *newcomers, *in_order[1:]]


def _summary(history: History, candidate: Candidate, trials: list[Trial], row: Row | None) -> Summary:
    status = _status(trials)
    tags: dict[str, object] = {
        NAME_TAG: candidate.name,
        STANDING_TAG: _standing_without_a_score(history, candidate, status),
        "caveat": None,
        "interval": None,
        "breach": None,
        "budget": None,
    }
    if row:
        tags |= _tags_of(history, row)
    return Summary(
        candidate=candidate,
        trials=trials,
        status=status,
        tags=as_tags(tags),
        figures=_figures_of(history, row) if row else {},
        final_budget=history.final_budget,
    )


def _status(trials: Sequence[Trial]) -> str:
    if not all(trial.state.finished for trial in trials):
        return RUNNING
    if any(trial.score is not None for trial in trials):
        return FINISHED
    return KILLED if all(trial.pruned for trial in trials) else FAILED


def _standing_without_a_score(history: History, candidate: Candidate, status: str) -> str:
    if candidate.id in history.fouls:
        return "disqualified"
    return {RUNNING: "running", KILLED: "pruned"}.get(status, "failed")


def _tags_of(history: History, row: Row) -> dict[str, object]:
    tags: dict[str, object] = {STANDING_TAG: row.standing or UNTESTED, "breach": row.breach}
    if history.trials_by_proposer[Role.COMPARE]:  # a comparison crowns nobody
        tags[STANDING_TAG] = COMPARED
    elif row.champion:  # queries find it by the bare word, so what qualifies that stands apart
        tags[NAME_TAG] = CHAMPION_MARK + row.name
        tags[STANDING_TAG] = Standing.CHAMPION
        tags["caveat"] = row.standing.removeprefix(Standing.CHAMPION).removeprefix(", ")
    if row.interval:
        tags["interval"] = format_estimate(row.score, row.interval)
    if row.budget:
        tags["budget"] = history.describe_budget(row.budget)
    return tags


def _figures_of(history: History, row: Row) -> dict[str, float]:
    figures = {"seeds": float(row.seeds), "failed_seeds": float(row.failed_seeds)}
    mean_key = _mean_key(history, row)
    figures[mean_key] = row.score
    if row.interval and mean_key == MEAN:
        figures["low"], figures["high"] = row.interval
    if history.traits.counts_tokens:
        figures["tokens_per_second"] = row.tokens_per_second
    keys = free_keys(row.metrics, taken={*figures, MEAN, "low", "high", "score"})
    return figures | {keys[name]: value for name, value in row.metrics.items()}


def _mean_key(history: History, row: Row) -> str:
    """Only means that may be compared share a key."""
    if row.standing in _NOT_COMPARABLE:
        return UNRANKED_MEAN
    return key_at_rung(MEAN, history, row.budget)
