"""How the score trades against the other metrics."""

from collections.abc import Sequence
from dataclasses import dataclass

from nightloop.config.constraints import Constraint, first_breach
from nightloop.runs.ledger.history import History
from nightloop.runs.views.leaderboard import Row

MOST_UNCONSTRAINED = 4
"""Beside the metrics that have a constraint, so many others get a chart."""
_LABELS = {"seconds": "seconds a trial", "tokens_per_second": "tokens a second", "flops": "FLOPs a token"}


@dataclass(frozen=True, kw_only=True)
class TradeOff:
    """The candidates that have one metric, each with its mean."""

    label: str
    constraint: Constraint | None
    points: list[tuple[float, Row]]
    contenders: list[tuple[float, Row]]
    """Those of the points that keep every other constraint."""


def trade_offs(history: History, rows: Sequence[Row]) -> list[TradeOff]:
    """One for each constraint, and then for a model's size and speed, or for the first few other metrics that vary."""
    measured = [(_measures(history, row), row) for row in rows if row.standing.is_ranked or row.breach]
    constraints = {constraint.metric: constraint for constraint in history.objective.constraints}

    def trade_off(metric: str) -> TradeOff:
        points = [(measures[metric], row) for measures, row in measured if metric in measures]
        other_bounds = [bound for bound in constraints.values() if bound.metric != metric]
        contenders = [
            (measures[metric], row)
            for measures, row in measured
            if metric in measures and not first_breach(other_bounds, measures)
        ]
        label = _LABELS.get(metric, metric)
        return TradeOff(label=label, constraint=constraints.get(metric), points=points, contenders=contenders)

    others = ["seconds", *(rows[0].metrics if rows else ())]
    if history.traits.counts_tokens:
        others = ["parameters", "tokens_per_second"]
    constrained = [trade_off(metric) for metric in constraints if metric != history.objective.metric]
    free = [trade_off(metric) for metric in dict.fromkeys(others) if metric not in constraints]
    if not history.traits.counts_tokens:
        free = [one for one in free if len({value for value, _ in one.points}) > 1]
    return [one for one in (*constrained, *free[:MOST_UNCONSTRAINED]) if one.points]


def frontier(history: History, trade_off: TradeOff) -> list[tuple[float, float]]:
    """The best score that each value of a one-sided bound would allow, as the steps of a Pareto front."""
    bound = trade_off.constraint
    if bound is None or (bound.min is not None and bound.max is not None):
        return []
    loss = history.objective.loss
    tightest_first = sorted(trade_off.contenders, key=lambda point: (bound.excess(point[0]), loss(point[1].score)))
    steps: list[tuple[float, float]] = []
    for value, row in tightest_first:
        if not steps or loss(row.score) < loss(steps[-1][1]):
            steps.append((value, row.score))
    return steps


def best_infeasible(history: History, rows: Sequence[Row]) -> Row | None:
    """The infeasible candidate with the best score, if it is ahead of the champion. It shows the constraints' price."""
    loss = history.objective.loss
    best = min((row for row in rows if row.breach), key=lambda row: loss(row.score), default=None)
    if best and rows[0].champion and loss(rows[0].score) <= loss(best.score):
        return None
    return best


def _measures(history: History, row: Row) -> dict[str, float]:
    measures = history.mean_measures(history.comparable_trials(row.candidate))
    if history.traits.counts_tokens:  # trials of earlier releases did not record it
        return {"parameters": row.parameters} | measures
    return measures
