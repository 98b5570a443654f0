"""A figure has as many digits as its error supports."""

import random
from decimal import Decimal

import pytest

from nightloop.rounding import estimate_parts, format_estimate, format_score, format_with_error


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [
        (1.27043, 0.0512, "1.270 ± 0.051"),
        (1.27043, 0.0996, "1.27 ± 0.10"),
        (1.27043, 0.00031, "1.27043 ± 0.00031"),
        (12345.6, 678, "12350 ± 680"),
        (-0.0002, 0.35, "0.00 ± 0.35"),
        (-1.2341e-8, 5.1e-10, "-1.234e-08 ± 0.051e-08"),
        (3.14159e12, 2e10, "3.142e+12 ± 0.020e+12"),
        (0.3, 0, "0.3000"),
        (0.3, 1e-16, "0.3000"),
    ],
)
def test_a_value_ends_where_its_error_does(value, error, text):
    assert format_with_error(value, error) == text


def test_a_single_score_is_rounded_to_the_noise_of_a_trial():
    assert [format_score(1.081834, noise=noise) for noise in (None, 0.005, 0.03, 4e-5)] == [
        "1.0818",
        "1.082",
        "1.08",
        "1.08183",
    ]
    assert format_estimate(0.0213, None, sign="+", noise=0.005) == "+0.021"


def test_any_estimate_reads_back_to_within_its_last_digit():
    rng = random.Random(0)
    for _ in range(3000):
        value = rng.gauss(0, 1) * 10 ** rng.uniform(-20, 20)
        error = abs(value) * 10 ** rng.uniform(-6, 2)
        figure, margin = map(Decimal, estimate_parts(value, (value - error, value + error)))
        assert figure.as_tuple().exponent == margin.as_tuple().exponent
        assert len(margin.normalize().as_tuple().digits) <= 2
        assert float(margin) == pytest.approx(error, rel=0.051, abs=0)
        assert abs(float(figure) - value) <= 0.051 * error
