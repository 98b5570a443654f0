"""The plots of the score against another metric."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from nightloop.config.constraints import Constraint
from nightloop.report.charts.canvas import (
    BLUE,
    CARD,
    GREY,
    INFEASIBLE_RINGS,
    INK,
    MOST_VECTOR_DOTS,
    ORANGE,
    as_svg,
    fit_score_axis,
    new_axes,
)
from nightloop.report.trade_offs import TradeOff, frontier
from nightloop.runs.ledger.history import History

_FORBIDDEN_BAND: dict[str, Any] = {"color": ORANGE, "alpha": 0.07, "linewidth": 0}


def score_against_metric(history: History, trade_off: TradeOff) -> str:
    """Plot each candidate's mean score against another metric, with the values that a constraint forbids."""
    values = np.array([value for value, _ in trade_off.points], dtype=float)
    scores = np.array([row.score for _, row in trade_off.points])
    is_champion = np.array([row.champion for _, row in trade_off.points])
    is_feasible = np.array([row.breach is None for _, row in trade_off.points])
    dots: dict[str, Any] = {"s": 14, "rasterized": len(values) > MOST_VECTOR_DOTS}
    with new_axes(CARD) as axes:
        axes.scatter(values[is_feasible], scores[is_feasible], color=GREY, linewidths=0, **dots)
        if not is_feasible.all():
            axes.scatter(values[~is_feasible], scores[~is_feasible], **INFEASIBLE_RINGS, **dots)
        if steps := frontier(history, trade_off):
            axes.step(*np.transpose(steps), where="post", color=INK, linewidth=0.9, label="best up to here")
        if is_champion.any():
            star: dict[str, Any] = {"s": 130, "color": BLUE, "marker": "*", "zorder": 3}
            axes.scatter(values[is_champion], scores[is_champion], label="champion", **star)
        always = [*scores[is_champion], *np.quantile(scores, [0.05, 0.75])]
        fit_score_axis(axes, history.objective, scores, always=always, if_near=[])
        _fit_metric_axis(axes, values, trade_off.constraint)
        axes.set(xlabel=trade_off.label, ylabel=history.objective.metric)
        return as_svg(axes, CARD)


def _fit_metric_axis(axes: Axes, values: np.ndarray, constraint: Constraint | None) -> None:
    """Use a logarithmic scale for values that span more than a decade, and shade what lies beyond the bounds."""
    bounds = [bound for bound in (constraint.min, constraint.max) if bound is not None] if constraint else []
    shown = np.array([*values, *bounds])
    axes.locator_params(axis="x", nbins=4)
    if 0 < 10 * shown.min() < shown.max():
        ticks_in_a_decade = (1, 3) if shown.max() < 100 * shown.min() else (1,)
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=ticks_in_a_decade, numticks=5))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    if shown.max() > 1000 and not 0 < shown.min() < 1:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if constraint is None:
        return
    for bound in bounds:
        axes.axvline(bound, color=ORANGE, linewidth=1.1)
    left, right = axes.get_xlim()
    if constraint.min is not None:
        axes.axvspan(left, constraint.min, **_FORBIDDEN_BAND)
    if constraint.max is not None:
        axes.axvspan(constraint.max, right, **_FORBIDDEN_BAND)
    axes.set_xlim(left, right)
