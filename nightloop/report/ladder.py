"""What a ladder of budgets showed: how the leaders' scores change with the budget, and whether their order holds."""

from dataclasses import dataclass
from itertools import combinations, pairwise
from statistics import fmean

from scipy.stats import kendalltau

from nightloop.rounding import Interval
from nightloop.runs.ledger.history import History
from nightloop.runs.ledger.records import Candidate
from nightloop.runs.views.leaderboard import Row, row_of
from nightloop.stats import interval

LEADERS = 5
FEWEST_TO_JUDGE = 5
"""With fewer candidates, not even a perfect order can be told from chance."""
TOO_FEW = "too few to tell"
CHANCE = 0.05
STRONG_AGREEMENT = 0.6
"""Kendall's tau at which four of five pairs keep their order."""


@dataclass(frozen=True, kw_only=True)
class RungScore:
    """A candidate's mean score at one budget."""

    budget: float
    score: float
    interval: Interval | None


@dataclass(frozen=True, kw_only=True)
class Climb:
    """One candidate's scores, from its shortest budget to its longest."""

    row: Row
    scores: list[RungScore]


def climbs(history: History, rows: list[Row], start: Row | None) -> list[Climb]:
    """Follow the first rows of the leaderboard up the ladder, and the start beside them."""
    leaders = [row for row in rows if history.at(row.budget).loss(row.candidate) is not None and not row.breach]
    followed = {row.candidate: row for row in (*leaders[:LEADERS], start) if row}
    return [Climb(row=row, scores=_scores_by_rung(history, row)) for row in followed.values()]


def _scores_by_rung(history: History, row: Row) -> list[RungScore]:
    found = []
    for budget in history.rungs:
        scores = history.at(budget).scores(row.candidate)
        if budget == row.budget:  # a champion's figure leaves out the trials that chose it
            found.append(RungScore(budget=budget, score=row.score, interval=row.interval))
        elif scores:
            found.append(RungScore(budget=budget, score=fmean(scores), interval=interval(scores)))
    return found


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """How well the order at a short budget held at a longer one."""

    short: float
    long: float
    tried: int
    """How many candidates have a score at the short budget."""
    scores: dict[str, tuple[float, float]]
    """The mean at the short and at the long budget, of each candidate that has both."""
    kept: int
    """How many pairs of those candidates stand in the same order at both."""
    swapped: int
    tau: float | None
    """Kendall's rank correlation. There is none of too few candidates, or if they all tie at one budget."""
    finding: str


def predictions(history: History) -> list[Prediction]:
    """Compare each rung with the final one, and then with the next. The shortest against the final comes first."""
    final = history.final_budget
    if final is None:
        return []
    shorter = [budget for budget in history.rungs if budget < final]
    steps = [*((budget, final) for budget in shorter), *pairwise(shorter)]
    return [_prediction(history, short, long) for short, long in steps]


def _prediction(history: History, short: float, long: float) -> Prediction:
    below = history.at(short)
    above = history.at(long)
    scores = {
        candidate.id: (fmean(below.scores(candidate.id)), _mean_score(above, candidate, history))
        for candidate in above.ranked()
        if below.loss(candidate.id) is not None
    }
    agreements = [(one[0] - other[0]) * (one[1] - other[1]) for one, other in combinations(scores.values(), 2)]
    tau = None
    finding = TOO_FEW
    if len(scores) >= FEWEST_TO_JUDGE and any(agreements):
        result = kendalltau(*zip(*scores.values(), strict=True))
        tau = float(result.statistic)
        finding = _finding(tau, float(result.pvalue))
    return Prediction(
        short=short,
        long=long,
        tried=len(below.ranked()),
        scores=scores,
        kept=len([product for product in agreements if product > 0]),
        swapped=len([product for product in agreements if product < 0]),
        tau=tau,
        finding=finding,
    )


def _mean_score(rung: History, candidate: Candidate, history: History) -> float:
    """A candidate's mean at one rung. At the final one it is the leaderboard's figure."""
    row = row_of(history, candidate) if rung is history else None
    return row.score if row else fmean(rung.scores(candidate.id))


def _finding(tau: float, chance: float) -> str:
    """Put a rank correlation in words, given the chance of one as far from 0 between unrelated scores."""
    if chance > CHANCE:
        return "not shown to beat chance"
    if tau < 0:
        return "misleading"
    return "good" if tau >= STRONG_AGREEMENT else "rough"


def summary(history: History, prediction: Prediction) -> str:
    """Say how well a short budget predicted the final one, and how little that may show."""
    short = history.describe_budget(prediction.short)
    long = history.describe_budget(prediction.long)
    count = len(prediction.scores)
    pairs = prediction.kept + prediction.swapped
    if prediction.finding == TOO_FEW:
        sentences = [
            f"It is too early to say how well trials of {short} predict those of {long}: "
            f"that takes {FEWEST_TO_JUDGE} candidates with distinct scores at both, and the search has {count}."
        ]
    else:
        sentences = [
            f"As a guide to the order at {long}, the order at {short} was {prediction.finding}: "
            f"it held in {prediction.kept} of {pairs} pairs, among the {count} candidates that ran at both."
        ]
    if 0 < count < prediction.tried:
        sentences.append(
            f"Those are only the ones that climbed, of {prediction.tried:,}. They were picked for looking good, "
            "so this says nothing of whether a slow starter was left behind."
        )
    champion = history.champion()
    ranked = history.at(prediction.short).ranked()
    if champion and champion in ranked:
        sentences.append(f"At {short} the champion is number {ranked.index(champion) + 1} of {len(ranked):,}.")
    return " ".join(sentences)
