"""The plot of the champion over time."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Annotation, Text
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Bbox, offset_copy

from nightloop.report.charts.canvas import (
    BLUE,
    GREY,
    INFEASIBLE_RINGS,
    INK,
    LAPTOP,
    MOST_VECTOR_DOTS,
    ORANGE,
    Layout,
    as_svg,
    draw_baselines,
    fit_score_axis,
    new_axes,
)
from nightloop.report.findings import Reign
from nightloop.runs.ledger.history import History

WORDED_LABELS = 6
"""Only so many of the latest champions are labelled with their edits. The others get just their number."""
SHORTEST_REIGN = 0.3
"""In trials. A reign is drawn at least this long, so that it can be seen."""
LABEL_PADDING = 4
"""In pixels."""
_INTERVAL_BAND: dict[str, Any] = {"color": BLUE, "alpha": 0.22, "linewidth": 0}


def champion_over_time(
    history: History, reigns: Sequence[Reign], baselines: Mapping[str, float], layout: Layout
) -> str:
    """Plot every comparable trial's score, and over them each champion's score and interval."""
    with new_axes(layout) as axes:
        scores = _draw_trials(axes, history)
        if history.input_change:
            axes.axvline(history.input_change.trials + 0.5, color=ORANGE, linewidth=1.1, label="the inputs changed")
        interval_ends: list[float] = []
        for reign in reigns:
            interval_ends += reign.interval or ()
        low, high = fit_score_axis(
            axes,
            history.objective,
            scores,
            always=[reign.score for reign in reigns],
            if_near=[*interval_ends, *baselines.values()],
        )
        labels = _draw_reigns(axes, reigns, trial_count=len(history.trials), layout=layout)
        draw_baselines(axes, baselines, low, high)
        off_scale = np.count_nonzero((scores < low) | (scores > high))
        label = "trial"
        if off_scale:
            label += f" ({off_scale:,} are off the scale)"
        axes.set(xlabel=label, ylabel=history.objective.metric, xlim=(0, len(history.trials) + 1))
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        _thin_out(axes, labels)
        return as_svg(axes, layout)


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
            **INFEASIBLE_RINGS,
        )
    starved = [trial for trial in shown if trial.starved]
    if starved:
        numbers = [trial.id for trial in starved]
        starved_scores = np.array([trial.score for trial in starved])
        axes.scatter(numbers, starved_scores, s=22, color=ORANGE, marker="x", linewidths=1, label="starved")
    return np.array([trial.score for trial in (*sound, *infeasible)])


def _draw_reigns(axes: Axes, reigns: Sequence[Reign], trial_count: int, layout: Layout) -> dict[int, Annotation]:
    """Draw each champion's line and interval. Return their labels by their numbers."""
    labels = {}
    for index, reign in enumerate(reigns):
        ended_under_other_conditions = reign.last_trial < reign.first_trial
        if ended_under_other_conditions:
            continue
        span = [reign.first_trial, max(reign.last_trial, reign.first_trial + SHORTEST_REIGN)]
        legend = "champion" if reign is reigns[-1] else None
        axes.plot(span, [reign.score, reign.score], color=BLUE, linewidth=2.2, label=legend)
        if reign.interval:
            axes.fill_between(span, *reign.interval, **_INTERVAL_BAND)
        labels[index + 1] = _label_reign(axes, reigns, index, trial_count, layout)
    if any(reign.interval for reign in reigns):
        axes.fill_between([], [], label="its 95% interval", **_INTERVAL_BAND)  # only for the legend
    return labels


def _thin_out(axes: Axes, labels: Mapping[int, Annotation]) -> None:
    """Where a label would cover a later champion's, cut it down to its number, or else take it away."""
    cast(Figure, axes.figure).draw_without_rendering()
    taken: list[Bbox] = []
    for number, label in reversed(list(labels.items())):
        if _box_of(label).count_overlaps(taken):
            label.set_text(str(number))
        if _box_of(label).count_overlaps(taken):
            label.remove()
        else:
            taken.append(_box_of(label))


def _box_of(label: Annotation) -> Bbox:
    """A label's box, without its pointer."""
    return Text.get_window_extent(label).padded(LABEL_PADDING)


def _label_reign(axes: Axes, reigns: Sequence[Reign], index: int, trial_count: int, layout: Layout) -> Annotation:
    """Put a numbered box above the start of a reign, clear of its line and of the one before."""
    reign = reigns[index]
    text = str(index + 1)
    points_above = 10
    if layout is LAPTOP and index >= len(reigns) - WORDED_LABELS:
        words = textwrap.fill(reign.edits or reign.champion.name, 34, max_lines=2, placeholder=" …")
        text = f"{text}: {words}"
        points_above = 20 + 32 * (index % 3)  # three heights in turn, since champions come in quick succession
    higher_line = max(reign.score, reigns[max(0, index - 1)].score)
    alignment = "left"
    pointer_corner = (0, 0)
    if reign.first_trial > 0.75 * trial_count:  # near the right edge, the box extends to the left
        alignment = "right"
        pointer_corner = (1, 0)
    return axes.annotate(
        text,
        (reign.first_trial, reign.score),
        xytext=(reign.first_trial, higher_line),
        textcoords=offset_copy(axes.transData, cast(Figure, axes.figure), y=points_above, units="points"),
        ha=alignment,
        fontsize=9,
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
