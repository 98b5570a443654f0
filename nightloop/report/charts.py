"""The report's plots, as SVG whose words stay text."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter
from matplotlib.transforms import offset_copy

from nightloop.config.constraints import Constraint
from nightloop.config.objective import Objective
from nightloop.report.findings import Reign
from nightloop.report.trade_offs import TradeOff, frontier
from nightloop.runs.ledger.history import History
from nightloop.runs.views.format import BASELINE_NAMES

INK = "#1f2430"
GREY = "#98a1b3"
BLUE = "#2457d6"
ORANGE = "#b4530a"
WORDED_LABELS = 6
"""Only so many of the latest champions are labelled with their edits. The others get just their number."""
MOST_VECTOR_DOTS = 1500
"""More are drawn as one image, to keep the file small."""
SHORTEST_REIGN = 0.3
"""In trials. A reign is drawn at least this long, so that it can be seen."""
FAR_OUT = 3
"""Tukey's fence: a score is an outlier beyond this many interquartile ranges past the third quartile."""
_INTERVAL_BAND: dict[str, Any] = {"color": BLUE, "alpha": 0.14, "linewidth": 0}
_FORBIDDEN_BAND: dict[str, Any] = {"color": ORANGE, "alpha": 0.07, "linewidth": 0}
_INFEASIBLE_RINGS: dict[str, Any] = {
    "facecolors": "none",
    "edgecolors": ORANGE,
    "linewidths": 0.7,
    "label": "infeasible",
}
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "nightloop",
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.formatter.useoffset": False,
    "xtick.color": "#5b6475",
    "ytick.color": "#5b6475",
    "legend.frameon": False,
}


def champion_over_time(history: History, reigns: Sequence[Reign], baselines: Mapping[str, float]) -> str:
    """Plot every comparable trial's score, and over them each champion's score and interval."""
    with _new_axes(width=10, height=4.4) as axes:
        scores = _draw_trials(axes, history)
        if history.input_change:
            axes.axvline(history.input_change.trials + 0.5, color=ORANGE, linewidth=1.1, label="the inputs changed")
        interval_ends: list[float] = []
        for reign in reigns:
            interval_ends += reign.interval or ()
        low, high = _fit_score_axis(
            axes,
            history.objective,
            scores,
            always=[reign.score for reign in reigns],
            if_near=[*interval_ends, *baselines.values()],
        )
        _draw_reigns(axes, reigns, trial_count=len(history.trials))
        _draw_baselines(axes, baselines, low, high)
        off_scale = np.count_nonzero((scores < low) | (scores > high))
        label = "trial"
        if off_scale:
            label += f" ({off_scale:,} are off the scale)"
        axes.set(xlabel=label, ylabel=history.objective.metric, xlim=(0, len(history.trials) + 1))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=5, fontsize=9)
        return _as_svg(axes)


def _draw_trials(axes: Axes, history: History) -> np.ndarray:
    """Draw each sound trial as a dot, or a ring if infeasible, and each starved one as a cross. Return sound scores."""
    shown = [
        trial
        for trial in history.trials.values()
        if history.is_comparable(trial) and trial.candidate not in history.fouls
    ]
    sound = [trial for trial in shown if trial.sound and not history.is_infeasible(trial.candidate)]
    scores = np.array([trial.score for trial in sound])
    axes.scatter(
        [trial.id for trial in sound],
        scores,
        s=10,
        color=GREY,
        alpha=0.6,
        linewidths=0,
        label="trial",
        rasterized=len(sound) > MOST_VECTOR_DOTS,
    )
    infeasible = [trial for trial in shown if trial.sound and history.is_infeasible(trial.candidate)]
    if infeasible:
        axes.scatter(
            [trial.id for trial in infeasible],
            np.array([trial.score for trial in infeasible]),
            s=10,
            rasterized=len(infeasible) > MOST_VECTOR_DOTS,
            **_INFEASIBLE_RINGS,
        )
    starved = [trial for trial in shown if trial.starved]
    if starved:
        numbers = [trial.id for trial in starved]
        starved_scores = np.array([trial.score for trial in starved])
        axes.scatter(numbers, starved_scores, s=22, color=ORANGE, marker="x", linewidths=1, label="starved")
    return np.array([trial.score for trial in (*sound, *infeasible)])


def _draw_reigns(axes: Axes, reigns: Sequence[Reign], trial_count: int) -> None:
    for index, reign in enumerate(reigns):
        ended_under_other_conditions = reign.last_trial < reign.first_trial
        if ended_under_other_conditions:
            continue
        span = [reign.first_trial, max(reign.last_trial, reign.first_trial + SHORTEST_REIGN)]
        legend = "champion" if reign is reigns[-1] else None
        axes.plot(span, [reign.score, reign.score], color=BLUE, linewidth=2.2, label=legend)
        if reign.interval:
            axes.fill_between(span, *reign.interval, **_INTERVAL_BAND)
        _label_reign(axes, reigns, index, trial_count)
    axes.fill_between([], [], label="its 95% interval", **_INTERVAL_BAND)  # only for the legend


def _label_reign(axes: Axes, reigns: Sequence[Reign], index: int, trial_count: int) -> None:
    """Put a numbered box above the start of a reign, clear of its line and of the one before."""
    reign = reigns[index]
    text = str(index + 1)
    points_above = 10
    if index >= len(reigns) - WORDED_LABELS:
        words = textwrap.fill(reign.edits or reign.champion.name, 34, max_lines=2, placeholder=" …")
        text = f"{text}  {words}".strip()
        points_above = 20 + 32 * (index % 3)  # three heights in turn, since champions come in quick succession
    higher_line = max(reign.score, reigns[max(0, index - 1)].score)
    alignment = "left"
    pointer_corner = (0, 0)
    if reign.first_trial > 0.75 * trial_count:  # near the right edge, the box extends to the left
        alignment = "right"
        pointer_corner = (1, 0)
    axes.annotate(
        text,
        (reign.first_trial, reign.score),
        xytext=(reign.first_trial, higher_line),
        textcoords=offset_copy(axes.transData, cast(Figure, axes.figure), y=points_above, units="points"),
        ha=alignment,
        fontsize=8.5,
        color=INK,
        bbox={"boxstyle": "round,pad=0.3", "facecolor": "white", "edgecolor": BLUE, "linewidth": 0.6, "alpha": 0.92},
        arrowprops={
            "arrowstyle": "-",
            "color": BLUE,
            "linewidth": 0.6,
            "relpos": pointer_corner,
            "shrinkA": 0,
        },
    )


def _draw_baselines(axes: Axes, baselines: Mapping[str, float], low: float, high: float) -> None:
    """Draw the two strongest."""
    strongest = sorted(baselines.items(), key=lambda baseline: baseline[1])
    for (name, score), dashes in zip(strongest, ("--", ":"), strict=False):
        label = f"{BASELINE_NAMES[name]} {score:.3f}"
        if not low < score < high:
            label += ", off the scale"
        axes.axhline(score, color=ORANGE, linestyle=dashes, linewidth=1.1, label=label)


def score_against_metric(history: History, trade_off: TradeOff) -> str:
    """Plot each candidate's mean score against another metric, with the values that a constraint forbids."""
    values = np.array([value for value, _ in trade_off.points], dtype=float)
    scores = np.array([row.score for _, row in trade_off.points])
    is_champion = np.array([row.champion for _, row in trade_off.points])
    is_feasible = np.array([row.breach is None for _, row in trade_off.points])
    dots: dict[str, Any] = {"s": 14, "rasterized": len(values) > MOST_VECTOR_DOTS}
    with _new_axes(width=5, height=3.3) as axes:
        axes.scatter(values[is_feasible], scores[is_feasible], color=GREY, linewidths=0, **dots)
        if not is_feasible.all():
            axes.scatter(values[~is_feasible], scores[~is_feasible], **_INFEASIBLE_RINGS, **dots)
        if steps := frontier(history, trade_off):
            axes.step(*np.transpose(steps), where="post", color=INK, linewidth=0.9, label="best up to here")
        if is_champion.any():
            star: dict[str, Any] = {"s": 130, "color": BLUE, "marker": "*", "zorder": 3}
            axes.scatter(values[is_champion], scores[is_champion], label="champion", **star)
        always = [*scores[is_champion], *np.quantile(scores, [0.05, 0.75])]
        _fit_score_axis(axes, history.objective, scores, always=always, if_near=[])
        _fit_metric_axis(axes, values, trade_off.constraint)
        axes.set(xlabel=trade_off.label, ylabel=history.objective.metric)
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, fontsize=9, columnspacing=1, handletextpad=0.3)
        return _as_svg(axes)


def _fit_metric_axis(axes: Axes, values: np.ndarray, constraint: Constraint | None) -> None:
    """Use a logarithmic scale for values that span more than a decade, and shade what lies beyond the bounds."""
    bounds = [bound for bound in (constraint.min, constraint.max) if bound is not None] if constraint else []
    shown = np.array([*values, *bounds])
    if 0 < 10 * shown.min() < shown.max():
        ticks_in_a_decade = (1, 3) if shown.max() < 1000 * shown.min() else (1,)
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=ticks_in_a_decade))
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


def _fit_score_axis(
    axes: Axes, objective: Objective, scores: np.ndarray, always: Sequence[float], if_near: Sequence[float]
) -> tuple[float, float]:
    """Set the limits of the score axis, and return them. Bad outliers are left off it, or they would flatten the rest.

    The scores in `always` are shown whatever they are. Those in `if_near` are, unless that would double the range.
    """
    losses = np.array([objective.loss(score) for score in scores] or [0.0])
    first_quartile, third_quartile = np.quantile(losses, [0.25, 0.75])
    fence = third_quartile + FAR_OUT * (third_quartile - first_quartile)
    best = losses.min()
    worst = max([losses[losses <= fence].max(), *map(objective.loss, always)])
    reach = worst - best
    near = [loss for loss in map(objective.loss, if_near) if best - reach < loss < worst + reach]
    shown = [best, worst, *near]
    # When all the scores are equal, or all are zero, the axis still needs a length.
    margin = 0.08 * (max(shown) - min(shown)) or 0.05 * abs(best) or 1
    # `loss` is its own inverse, so it also turns a loss back into a score.
    low, high = sorted([objective.loss(min(shown) - margin), objective.loss(max(shown) + margin)])
    if math.isfinite(high - low):
        axes.set_ylim(low, high)
    return low, high


@contextmanager
def _new_axes(width: float, height: float) -> Iterator[Axes]:
    """Yield the axes of a new figure, whose size is in inches. Our style holds until the block ends."""
    # Matplotlib warns of glyphs that its font lacks, but it is the browser that draws the text.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        yield Figure((width, height), layout="constrained").subplots()


def _as_svg(axes: Axes) -> str:
    """Render the figure as an `<svg>` element, without the prologue and the metadata of a file."""
    text = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    cast(Figure, axes.figure).savefig(text, format="svg", dpi=160, metadata=no_metadata)
    return "<svg" + text.getvalue().partition("<svg")[2]
