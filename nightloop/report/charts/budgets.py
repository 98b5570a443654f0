"""The plots of a ladder: the leaders' scores against the budget, and the short scores against the long."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from nightloop.report.charts.canvas import BLUE, GREY, Layout, as_svg, draw_baselines, fit_score_axis, new_axes
from nightloop.report.ladder import Climb, Prediction
from nightloop.runs.ledger.history import History
from nightloop.text import one_line

LAYOUT = Layout("budgets", width=3.8, height=4.1, legend_columns=2)
LONGEST_NAME = 18
_COLOURS = ("#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#1f2430", "#7b5ea7")
_MARKERS = ("s", "^", "D", "v", "P", "X")


def score_against_budget(history: History, climbs: Sequence[Climb], baselines: Mapping[str, float]) -> str:
    """Draw a line through each leader's mean scores, with their intervals."""
    with new_axes(LAYOUT) as axes:
        for climb, colour, marker in zip(climbs, _COLOURS, _MARKERS, strict=False):
            if climb.row.champion:
                _draw_climb(axes, climb, BLUE, "o", weight=2.2)
            else:
                _draw_climb(axes, climb, colour, marker, weight=1)
        scores = [rung.score for climb in climbs for rung in climb.scores]
        best_baseline = dict(sorted(baselines.items(), key=lambda baseline: baseline[1])[:1])
        near = list(best_baseline.values())
        low, high = fit_score_axis(axes, history.objective, np.array(scores), always=scores, if_near=near)
        draw_baselines(axes, best_baseline, low, high)
        axes.set_xscale("log")
        axes.set_xticks(
            history.rungs, [history.describe_budget(budget).removesuffix(" tokens") for budget in history.rungs]
        )
        axes.xaxis.set_minor_locator(NullLocator())
        axes.margins(x=0.12)
        unit = ", in tokens" if history.budget_is_tokens else ""
        axes.set(xlabel=f"budget of a trial{unit}", ylabel=history.objective.metric)
        return as_svg(axes, LAYOUT)


def _draw_climb(axes: Axes, climb: Climb, colour: str, marker: str, weight: float) -> None:
    budgets = [rung.budget for rung in climb.scores]
    scores = [rung.score for rung in climb.scores]
    # Matplotlib leaves a label out of the legend if it begins with an underscore.
    label = " " + one_line(climb.row.name, LONGEST_NAME)
    axes.plot(budgets, scores, color=colour, marker=marker, markersize=4, linewidth=weight, label=label, zorder=weight)
    for rung in climb.scores:
        if rung.interval:
            error = rung.interval[1] - rung.score
            axes.errorbar(rung.budget, rung.score, yerr=abs(error), color=colour, linewidth=0.8, capsize=3)


def long_against_short(history: History, prediction: Prediction) -> str:
    """Draw a dot for each candidate that has a score at both budgets."""
    champion = history.champion()
    others = [scores for candidate, scores in prediction.scores.items() if not champion or candidate != champion.id]
    metric = history.objective.metric
    with new_axes(LAYOUT) as axes:
        axes.scatter(
            [short for short, _ in others],
            [long for _, long in others],
            s=20,
            color=GREY,
            linewidths=0,
            label="ran at both",
        )
        if champion and champion.id in prediction.scores:
            short, long = prediction.scores[champion.id]
            axes.scatter(short, long, s=130, color=BLUE, marker="*", label="champion")
        axes.locator_params(axis="x", nbins=4)
        axes.set_xlabel(f"{metric} at {history.describe_budget(prediction.short)}")
        axes.set_ylabel(f"{metric} at {history.describe_budget(prediction.long)}")
        return as_svg(axes, LAYOUT)
