import numpy as np
import pytest

from nightloop.config.space import Choices, Range, within
from nightloop.search.model.encoding import Encoding

SPACE = {
    "rate": Range(1e-5, 0.1, log=True),
    "narrow": Range(0.9990, 0.9999),
    "layers": Range(1, 4),
    "units": Range(16, 512, log=True),
    "width": Range(0.1, 0.75, step=0.2),
    "fixed": Range(3.0, 3.0),
    "batch": Choices((8, 2, 4)),
    "shape": Choices(([1, 2], "flat", True, 1)),
    "slope": Range(-1.0, 1.0, when={"shape": ["flat", 1]}),
}
ENCODING = Encoding(SPACE)


def test_any_coordinates_snap_to_a_point_of_the_space_that_has_those_coordinates():
    rng = np.random.default_rng(0)
    wild = np.where(ENCODING.choice_counts > 0, rng.integers(-1, 6, (300, 9)), rng.normal(0.5, 0.5, (300, 9)))
    for coordinates in ENCODING.snapped(wild):
        params = ENCODING.params(coordinates)
        assert repr(within(SPACE, params, usual={})) == repr(params)
        assert ENCODING.coordinates(params) == pytest.approx(coordinates.tolist(), abs=2e-3, nan_ok=True)
        assert not ENCODING.leftovers(params)


def test_random_shares_give_each_step_and_each_choice_an_equal_chance():
    points = [ENCODING.params(row) for row in ENCODING.from_shares(np.random.default_rng(0).random((2000, 9)))]
    for name, values in {"layers": 4, "width": 4, "batch": 3}.items():
        _, counts = np.unique([params[name] for params in points], return_counts=True)
        assert counts / 2000 == pytest.approx([1 / values] * values, abs=0.03)


def test_a_value_from_an_earlier_space_is_told_apart_from_those_of_this_one():
    earlier = {"rate": 1.0, "units": 0, "batch": 5, "shape": "round", "gone": 2}
    assert ENCODING.coordinates(earlier)[0] == pytest.approx(1.25)
    assert ENCODING.leftovers(earlier).keys() == {"units=0", "batch=5", "shape=round", "gone=2"}
    assert np.isfinite(ENCODING.to_features(np.array([ENCODING.coordinates(earlier)]))).all()
