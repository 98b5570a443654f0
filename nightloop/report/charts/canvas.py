"""What the plots share: their colours and sizes, the axis of scores, and the way to SVG."""

import io
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nightloop.config.objective import Objective
from nightloop.runs.views.format import format_scores


class Layout(NamedTuple):
    """The size of a plot, in inches. A browser scales its words with it, so each width of screen has its own."""

    name: str
    width: float
    height: float
    legend_columns: int


LAPTOP = Layout("laptop", width=10, height=4.4, legend_columns=5)
TABLET = Layout("tablet", width=6.5, height=4.2, legend_columns=3)
PHONE = Layout("phone", width=3.6, height=4.2, legend_columns=2)
CARD = Layout("card", width=3.8, height=3.3, legend_columns=2)
"""One of several in a row, or the whole width of a phone."""

INK = "#1f2430"
GREY = "#98a1b3"
BLUE = "#2457d6"
ORANGE = "#b4530a"
MOST_VECTOR_DOTS = 1500
"""More are drawn as one image, to keep the file small."""
FAR_OUT = 3
"""Tukey's fence: a score is an outlier beyond this many interquartile ranges past the third quartile."""
INFEASIBLE_RINGS: dict[str, Any] = {
    "facecolors": "none",
    "edgecolors": ORANGE,
    "linewidths": 0.7,
    "label": "infeasible",
}
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.formatter.useoffset": False,
    "xtick.color": "#5b6475",
    "ytick.color": "#5b6475",
    "legend.frameon": False,
    "legend.fontsize": 9,
    "legend.columnspacing": 1,
    "legend.handlelength": 1.6,
    "legend.handletextpad": 0.4,
}


def draw_baselines(axes: Axes, baselines: Mapping[str, float], low: float, high: float) -> None:
    """Draw the two strongest."""
    strongest = sorted(baselines.items(), key=lambda baseline: baseline[1])
    for (name, score), dashes in zip(strongest, ("--", ":"), strict=False):
        label = format_scores({name: score})
        if not low < score < high:
            label += "\n(off the scale)"
        axes.axhline(score, color=ORANGE, linestyle=dashes, linewidth=1.1, label=label)


def fit_score_axis(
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
def new_axes(layout: Layout) -> Iterator[Axes]:
    """Yield the axes of a new figure. Our style holds until the block ends."""
    # The ids within a plot must not be those of one that the page hides.
    style = _STYLE | {"svg.hashsalt": layout.name}
    # Matplotlib warns of glyphs that its font lacks, but it is the browser that draws the text.
    with matplotlib.rc_context(style), warnings.catch_warnings(action="ignore"):
        yield Figure((layout.width, layout.height), layout="constrained").subplots()


def as_svg(axes: Axes, layout: Layout) -> str:
    """Render the figure with its legend as an `<svg>` element, without the prologue and the metadata of a file."""
    figure = cast(Figure, axes.figure)
    figure.legend(loc="outside upper center", ncols=layout.legend_columns)
    text = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(text, format="svg", dpi=160, metadata=no_metadata)
    return "<svg" + text.getvalue().partition("<svg")[2]
