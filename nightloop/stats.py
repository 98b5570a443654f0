"""Student's t distribution, without SciPy: loading that would take as long as all the rest of `status`."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import fmean, stdev

BISECTIONS = 52
"""One for each bit of a float's mantissa."""


def interval(scores: Sequence[float], level: float = 0.95) -> tuple[float, float] | None:
    """Student's confidence interval for the mean of the scores. A single score has none."""
    if len(scores) < 2:
        return None
    mean = fmean(scores)
    half_width = critical_value(len(scores) - 1, level) * stdev(scores) / len(scores) ** 0.5
    return mean - half_width, mean + half_width


def error_of_difference(means: Sequence[tuple[tuple[float, float], int]]) -> float:
    """Half the width of Welch's 95% interval for a difference of means, given each one's own interval and count."""
    variances = [((high - low) / 2 / critical_value(count - 1)) ** 2 for (low, high), count in means]
    total = sum(variances)
    if total == 0:
        return 0.0
    degrees = 1 / sum((own / total) ** 2 / (count - 1) for own, (_, count) in zip(variances, means, strict=True))
    return critical_value(max(1, math.floor(round(degrees, 6)))) * math.sqrt(total)


@cache
def critical_value(degrees: int, level: float = 0.95) -> float:
    """The t that |T| stays below with probability `level`.

    It is found by bisection on the angle in t = √degrees · tan(angle), which has a finite range where t has none.
    """
    low = 0.0
    high = math.pi / 2
    for _ in range(BISECTIONS):
        angle = (low + high) / 2
        if _probability_inside(degrees, angle) < level:
            low = angle
        else:
            high = angle
    return math.sqrt(degrees) * math.tan(angle)


def _probability_inside(degrees: int, angle: float) -> float:
    """P(|T| < √degrees · tan(angle)), by the series in cos(angle) of Abramowitz and Stegun's 26.7.3 and 26.7.4."""
    first_power = degrees % 2
    cosine = math.cos(angle)
    term = cosine**first_power
    series = 0.0
    for power in range(first_power, degrees - 1, 2):
        series += term
        term = term * cosine**2 * (power + 1) / (power + 2)
    if degrees % 2 == 0:
        return math.sin(angle) * series
    return 2 / math.pi * (angle + math.sin(angle) * series)
