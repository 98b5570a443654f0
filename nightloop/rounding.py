"""Scores written with no more digits than their error supports."""

import math

Interval = tuple[float, float]

ERROR_DIGITS = 2
"""An error is given to so many significant digits, and its value to the same decimal place."""
MOST_DIGITS = 8
"""An error too small to show within so many digits of its value is only the rounding of floats."""
_SMALLEST_PLAIN = 1e-4
_HIGHEST_PLAIN_PLACE = 4
"""A smaller figure gets an exponent, and so does one whose last digit stands for a higher power of ten."""


def format_score(score: float, sign: str = "", noise: float | None = None) -> str:
    """Write a score that has no interval. `noise` is the standard deviation of one trial, if that is known.

    The last digit is then worth no more than half the noise. Otherwise there are four decimals, unless that would hide
    a small score or bloat a large one.
    """
    if noise and _is_visible(noise, score):
        place = _leading_place(noise / 2)
        return _written(score, place, _exponent(score, place), sign)
    if 0.1 <= abs(score) < 1e4:
        return f"{score:{sign}.4f}"
    return f"{score:{sign}.5g}"


def format_estimate(value: float, interval: Interval | None, sign: str = "", noise: float | None = None) -> str:
    """Write a mean with its interval, as `1.270 ± 0.051`. Without one it is written as a single score."""
    figure, error = estimate_parts(value, interval, sign, noise)
    return f"{figure} ± {error}" if error else figure


def estimate_parts(
    value: float, interval: Interval | None, sign: str = "", noise: float | None = None
) -> tuple[str, str]:
    """Write a mean and the half-width of its interval apart, for a table. The second is empty if there is none."""
    error = (interval[1] - interval[0]) / 2 if interval else 0.0
    if not _is_visible(error, value):
        return format_score(value, sign, noise), ""
    rounded_error = float(f"{error:.{ERROR_DIGITS}g}")  # 0.0996 becomes 0.10, whose digits stand a place higher
    place = _leading_place(rounded_error) - ERROR_DIGITS + 1
    exponent = _exponent(max(abs(value), error), place)
    return _written(value, place, exponent, sign), _written(error, place, exponent)


def format_with_error(value: float, error: float, sign: str = "") -> str:
    """Write a value and the half-width of its interval, as `1.270 ± 0.051`."""
    return format_estimate(value, (value - error, value + error), sign)


def format_tick(value: float, step: float) -> str:
    """Write a number of an axis, down to the digit in which it differs from the next."""
    place = _leading_place(step)
    return _written(value, place, _exponent(value, place)) if abs(value) > step / 2 else "0"


def _is_visible(error: float, value: float) -> bool:
    return math.isfinite(error) and error > abs(value) * 10**-MOST_DIGITS


def _leading_place(number: float) -> int:
    """The power of ten that a number's first digit stands for."""
    return int(f"{number:e}".partition("e")[2])


def _exponent(size: float, place: int) -> int:
    """The power of ten to write after a figure of this size, whose last digit stands at `place`. It is mostly 0."""
    if max(abs(size), 10.0**place) >= _SMALLEST_PLAIN and place <= _HIGHEST_PLAIN_PLACE:
        return 0
    return max(_leading_place(size), place) if size else place


def _written(number: float, place: int, exponent: int, sign: str = "") -> str:
    decimals = max(0, exponent - place)
    digits = f"{round(number, -place) / 10.0**exponent:{sign}z.{decimals}f}"
    return f"{digits}e{exponent:+03d}" if exponent else digits
