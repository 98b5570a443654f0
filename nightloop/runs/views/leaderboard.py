"""The leaderboard: each candidate's score, how sure that is, and where the candidate stands."""

from dataclasses import dataclass, field, replace
from enum import Enum, StrEnum, auto
from statistics import fmean

from nightloop.config.recipe import Params
from nightloop.runs.ledger.history import History, means_by_name
from nightloop.runs.ledger.records import FRESH_SEEDS, Candidate, Ruling, Trial
from nightloop.stats import interval


class Standing(StrEnum):
    """Where a candidate stands, in the words that users see."""

    CHAMPION = "champion"
    PROVISIONAL = "champion, not yet measured"
    UNSEEDED = "champion, unconfirmed across seeds"
    LEADER = "unconfirmed leader"
    ON_TRIAL = "in a verdict"
    FORMER = "former champion"
    HELD_OFF = "not proven better"
    INFEASIBLE = "infeasible"
    OTHER_BUDGET = "other budget"
    FAILED_AT_FINAL = "failed at the final budget"
    OTHER_HARDWARE = "other hardware"
    OUTDATED = "older data or libraries"
    STARVED = "starved, so not ranked"
    UNTESTED = ""

    @property
    def is_ranked(self) -> bool:
        """Whether the score may be compared with the champion's."""
        return self not in _UNRANKED


_UNRANKED = (
    Standing.INFEASIBLE,
    Standing.OTHER_BUDGET,
    Standing.FAILED_AT_FINAL,
    Standing.OTHER_HARDWARE,
    Standing.OUTDATED,
    Standing.STARVED,
)


@dataclass(frozen=True, kw_only=True)
class Row:
    """One candidate's row. Its fields are the keys of `leaderboard --json`."""

    candidate: str
    """The candidate's id."""
    name: str
    params: Params
    score: float
    """The mean over `seeds` trials."""
    interval: tuple[float, float] | None
    """The mean's 95% confidence interval. A single trial has none."""
    seeds: int
    failed_seeds: int
    """Trials that got no score through the candidate's own fault."""
    champion: bool
    standing: Standing
    parameters: int
    """The size of the model."""
    tokens_per_second: float
    proposer: str
    edit: str
    self_reported: bool
    starved_seeds: int = 0
    """Trials that the machine took time from. They are not in `score`, unless there are no others."""
    seeded: bool = True
    """Whether its trials differ by their seeds. If not, `seeds` counts runs."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The mean of each number that its trials reported beside their scores."""
    breach: str | None = None
    """How it breaks `task.constraints`, if it does."""
    budget: float | None = None
    """The seconds or the tokens that each of those trials had."""


class _Basis(Enum):
    """Which of a candidate's trials its score is taken from, from the most trustworthy to the least."""

    FRESH = auto()
    """The champion's trials since it became champion. The earlier ones selected it, and so flatter it."""
    COMPARABLE = auto()
    """Its trials on the present hardware and inputs."""
    INCOMPARABLE = auto()
    """Its trials on other hardware, or on older inputs."""
    STARVED = auto()
    """Its trials that the machine took time from."""


def leaderboard(history: History, top: int | None = None) -> list[Row]:
    """List the champion, then the others by their mean score, and last those whose score cannot be ranked.

    A ladder's rungs follow one another, the final one first. Each is in order by itself.
    """
    rows = []
    for candidate in history.in_order()[:top]:
        row = row_of(history, candidate)
        if row:
            rows.append(row)
    leader = _place_of_leader(history, rows)
    if leader is not None:
        rows[leader] = replace(rows[leader], standing=Standing.LEADER)
    return rows


def row_of(history: History, candidate: Candidate) -> Row | None:
    """Build a candidate's row. It has none until it has a score, and none after a foul."""
    if candidate.id in history.fouls:
        return None
    rung = history.at(rung_of(history, candidate.id))
    row = _row_on_one_rung(rung, candidate, is_champion=candidate is history.champion())
    if row is None or rung is history:
        return row
    standing = row.standing
    if history.has_failed(candidate.id):
        standing = Standing.FAILED_AT_FINAL
    elif standing.is_ranked:
        standing = Standing.OTHER_BUDGET
    return replace(row, standing=standing)


def rung_of(history: History, candidate: str) -> float | None:
    """The rung whose trials stand for a candidate: the final one if it has a score there, or else its longest."""
    scored = [trial for trial in history.trials_of(candidate) if trial.score is not None]
    trusted = [trial for trial in scored if trial.sound] or scored
    budgets = {trial.budget for trial in trusted}
    return next((rung for rung in history.rungs_in_order if rung in budgets), history.final_budget)


def _row_on_one_rung(history: History, candidate: Candidate, is_champion: bool) -> Row | None:
    basis, trials = _best_trials(history, candidate, is_champion)
    if not trials:
        return None
    counted = [trial for trial in trials if trial.sound or basis is _Basis.STARVED]
    scores = [trial.score for trial in counted if trial.score is not None]
    measured = counted
    if basis is _Basis.FRESH:  # all of its trials decide whether it is feasible
        measured = [trial for trial in history.comparable_trials(candidate.id) if trial.sound]
    return Row(
        candidate=candidate.id,
        name=candidate.name,
        params=candidate.params,
        score=fmean(scores),
        interval=interval(scores),
        seeds=len(scores),
        failed_seeds=len([trial for trial in trials if trial.at_fault]),
        champion=is_champion,
        standing=_standing(history, candidate, basis, counted),
        parameters=candidate.parameters,
        tokens_per_second=fmean(trial.tokens_per_second or 0 for trial in counted),
        proposer=candidate.proposer,
        edit=candidate.edit,
        self_reported=history.objective.self_reported,
        starved_seeds=len(_starved_trials(history, candidate)),
        seeded=history.takes_seed(candidate.id),
        metrics=means_by_name(trial.metrics for trial in measured),
        breach=history.breach(candidate.id),
        budget=counted[-1].budget,
    )


def _best_trials(history: History, candidate: Candidate, is_champion: bool) -> tuple[_Basis, list[Trial]]:
    """Choose the most trustworthy group of the candidate's trials that has a score in it."""
    # A score that only repeats was not flattered by its selection, so all of its trials count.
    if is_champion and not history.repeats(candidate.id):
        fresh = history.fresh_champion_trials()
        if _any_sound(fresh):
            return _Basis.FRESH, fresh
    comparable = history.comparable_trials(candidate.id)
    if _any_sound(comparable):
        return _Basis.COMPARABLE, comparable
    incomparable = history.incomparable_trials(candidate.id)
    if _any_sound(incomparable):
        return _Basis.INCOMPARABLE, incomparable
    return _Basis.STARVED, _starved_trials(history, candidate)


def _any_sound(trials: list[Trial]) -> bool:
    return any(trial.sound for trial in trials)


def _starved_trials(history: History, candidate: Candidate) -> list[Trial]:
    return [trial for trial in history.final_trials(candidate.id) if trial.starved]


def _standing(history: History, candidate: Candidate, basis: _Basis, counted: list[Trial]) -> Standing:
    if basis is _Basis.STARVED:
        return Standing.STARVED
    if basis is _Basis.INCOMPARABLE:
        has_present_inputs = counted[0].inputs == history.inputs
        return Standing.OTHER_HARDWARE if has_present_inputs else Standing.OUTDATED
    if history.is_infeasible(candidate.id):
        return Standing.INFEASIBLE
    if candidate is history.champion():
        is_measured = basis is _Basis.FRESH and len(counted) >= FRESH_SEEDS
        return _champions_standing(history, candidate, is_measured)
    return _standing_by_last_verdict(history, candidate)


def _champions_standing(history: History, champion: Candidate, is_measured: bool) -> Standing:
    if history.objective.exact:
        return Standing.CHAMPION
    if not history.takes_seed(champion.id):
        return Standing.UNSEEDED
    return Standing.CHAMPION if is_measured else Standing.PROVISIONAL


def _standing_by_last_verdict(history: History, candidate: Candidate) -> Standing:
    own = (verdict for verdict in reversed(history.verdicts) if verdict.challenger == candidate.id)
    last = next((verdict for verdict in own if history.is_final(verdict.budget)), None)
    if last is None:
        return Standing.UNTESTED
    if last.ruling is Ruling.OPEN:
        return Standing.ON_TRIAL
    return Standing.FORMER if last.ruling.crowns else Standing.HELD_OFF


def _place_of_leader(history: History, rows: list[Row]) -> int | None:
    """Find the best row that has neither had a verdict nor failed, if it looks better than the first row."""
    for place, row in enumerate(rows[1:], 1):
        if row.standing is Standing.UNTESTED and not row.failed_seeds:
            first = rows[0]
            is_ahead = history.objective.loss(row.score) < history.objective.loss(first.score)
            if is_ahead or not first.standing.is_ranked:
                return place
            break
    return None
