"""The points of a space as arrays.

A point's *coordinates* have a number for each parameter: how far along its range it lies, from 0 to 1, or the index of
its choice. They are NaN where the parameter does not exist. Its *features* are what the kernel compares.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from nightloop.config.recipe import Params, Value
from nightloop.config.space import Choices, Range, Space, is_among, is_number, value_key

Array = NDArray[np.float64]

CATEGORY = math.sqrt(0.5)
"""The feature of a value that is no number, which puts any two such values at a distance of 1."""
NUMBER_AS_CATEGORY = 0.4
"""Each listed number is also a category, with this weight, since 96 need not score between 64 and 128."""
OVERHANG = 1.0
"""A value from an earlier space lies at most so many widths outside its range, or it would outweigh all others."""
DIGITS = 4
"""A proposed number has enough digits to tell a ten-thousandth of its range apart."""


class Encoding:
    """The translation between a space's points, their coordinates and their features."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self._columns = {name: column for column, name in enumerate(space)}
        self._lists = {name: listed for name, listed in space.items() if isinstance(listed, Choices)}
        self._ranges = {name: bounds for name, bounds in space.items() if isinstance(bounds, Range)}
        self._listed_positions = {
            name: _positions(listed.domain)
            for name, listed in self._lists.items()
            if all(map(is_number, listed.domain))
        }
        self.number_features = [*self._ranges, *self._listed_positions]
        categories = [f"{name}={value_key(value)}" for name, listed in self._lists.items() for value in listed.domain]
        self.features = [*self.number_features, *categories]
        """The features' names. The numbers come first, and each spans -0.5 to 0.5."""
        self.choice_counts = np.array([self._lists[name].size if name in self._lists else 0 for name in space])
        """For each parameter, how many values it lists. A range has 0."""

    def coordinates(self, params: Params) -> list[float]:
        """A point's coordinates. A value outside its range lies beyond 0 or 1, and an unlisted one at the nearest."""
        return [
            _coordinate(dimension, params[name]) if name in params else math.nan
            for name, dimension in self.space.items()
        ]

    def leftovers(self, params: Params) -> dict[str, float]:
        """Further features, for the values that the coordinates cannot tell."""
        return {f"{name}={value}": CATEGORY for name, value in params.items() if not self._can_tell(name, value)}

    def params(self, coordinates: Array) -> dict[str, Value]:
        """The point that has these coordinates."""
        params = {}
        for (name, dimension), coordinate in zip(self.space.items(), coordinates.tolist(), strict=True):
            if math.isnan(coordinate):
                continue
            if isinstance(dimension, Choices):
                params[name] = dimension.point(int(coordinate))
            else:
                params[name] = dimension.readable(float(_value_at(dimension, coordinate)), DIGITS)
        return params

    def from_shares(self, shares: Array) -> Array:
        """The coordinates of points of the unit cube, which gives each of a parameter's values an equal part."""
        coordinates = np.where(self.choice_counts > 0, np.floor(shares * self.choice_counts), shares)
        for name, bounds in self._ranges.items():
            if bounds.has_even_steps and bounds.size > 1:
                column = self._columns[name]
                coordinates[:, column] = np.floor(shares[:, column] * bounds.size) / (bounds.size - 1)
        return self.snapped(coordinates)

    def snapped(self, coordinates: Array) -> Array:
        """The nearest coordinates that are points of the space: within the bounds, on the steps, and as `when` says."""
        result = np.clip(coordinates, 0, np.where(self.choice_counts > 0, self.choice_counts - 1, 1))
        for name, dimension in self.space.items():
            column = self._columns[name]
            if isinstance(dimension, Range) and dimension.high == dimension.low:
                result[:, column] = 0
            elif isinstance(dimension, Range) and dimension.stride:
                steps = np.round((_value_at(dimension, result[:, column]) - dimension.low) / dimension.stride)
                values = dimension.low + np.minimum(steps, dimension.step_count) * dimension.stride
                result[:, column] = _position_of(dimension, values)
            for parent, values in dimension.when.items():
                indices = [self._lists[parent].index(value) for value in values]
                result[~np.isin(result[:, self._columns[parent]], indices), column] = math.nan
        return result

    def to_features(self, coordinates: Array) -> Array:
        """A row of features for each row of coordinates. A parameter that does not exist has only zeros."""
        numbers = [np.nan_to_num(coordinates[:, [self._columns[name] for name in self._ranges]] - 0.5)]
        categories = []
        for name, listed in self._lists.items():
            is_chosen = coordinates[:, [self._columns[name]]] == np.arange(listed.size)
            if name in self._listed_positions:
                numbers.append(is_chosen @ (self._listed_positions[name][:, None] - 0.5))
                categories.append(is_chosen * NUMBER_AS_CATEGORY)
            else:
                categories.append(is_chosen * CATEGORY)
        return np.hstack([*numbers, *categories])

    def _can_tell(self, name: str, value: Value) -> bool:
        if name in self._lists:
            return is_among(value, self._lists[name].domain)
        return name in self._ranges and _has_position(self._ranges[name], value)


def _coordinate(dimension: Range | Choices, value: Value) -> float:
    if isinstance(dimension, Choices):
        return dimension.index(dimension.nearest(value))
    if not _has_position(dimension, value):
        return math.nan
    return min(max(float(_position_of(dimension, value)), -OVERHANG), 1 + OVERHANG)


def _has_position(bounds: Range, value: Value) -> bool:
    return is_number(value) and (value > 0 or not bounds.log)


def _position_of(bounds: Range, values: Array | float) -> Array | float:
    """How far along the range the values lie."""
    if bounds.log:
        return np.log(values / bounds.low) / (math.log(bounds.high / bounds.low) or 1)
    return (values - bounds.low) / (bounds.high - bounds.low or 1)


def _value_at(bounds: Range, positions: Array | float) -> Array | float:
    if bounds.log:
        return bounds.low * (bounds.high / bounds.low) ** positions
    return bounds.low + positions * (bounds.high - bounds.low)


def _positions(numbers: Sequence[float]) -> Array:
    """How far along their list some numbers lie. Positive ones are read on a log scale."""
    bounds = Range(min(numbers), max(numbers), log=min(numbers) > 0)
    return np.asarray(_position_of(bounds, np.array(numbers, float)))
