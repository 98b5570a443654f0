"""Probability distributions that can both draw a value and give a value's exact chance, as a Hastings ratio needs."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from nightloop.models.fields import Fields, NoDefault, Values, read_fields
from nightloop.search.walk.names import listed_default

Choose = Callable[[Sequence[Any], Sequence[float]], Any]
"""Picks one of the values by its weight. It is the walk's only randomness, so a test can follow every branch."""
FAVOURITE_SHARE = 0.85
"""How often a drawn field takes its favourite value outright. Otherwise any of its values is as likely as another."""


def chooser(rng: random.Random) -> Choose:
    return lambda values, weights: rng.choices(values, weights)[0]


class Distribution(Protocol):
    """A distribution over finitely many values."""

    def draw(self, choose: Choose) -> Any:
        """One value, at random."""

    def chance(self, value: Any) -> float:
        """The probability that `draw` gives this value."""


@dataclass(frozen=True)
class Categorical:
    """One of the listed values, each in proportion to its weight."""

    values: Sequence[Any]
    weights: Sequence[float]

    def draw(self, choose: Choose) -> Any:
        return choose(self.values, self.weights)

    def chance(self, value: Any) -> float:
        matching = (weight for listed, weight in zip(self.values, self.weights, strict=True) if listed == value)
        return sum(matching) / sum(self.weights)


def uniform(values: Sequence[Any]) -> Categorical:
    return Categorical(values, [1.0] * len(values))


def always(value: Any) -> Categorical:
    """The distribution of a single value. Drawing from it still uses up one random number."""
    return uniform([value])


def favouring(favourite: Any, values: Sequence[Any]) -> Categorical:
    """Mostly the favourite, if that is among the values."""
    even_share = (1 - FAVOURITE_SHARE) / len(values)
    weights = [even_share] * len(values)
    for index, value in enumerate(values):
        if value == favourite:
            weights[index] += FAVOURITE_SHARE
    return Categorical(values, weights)


@dataclass(frozen=True)
class Mixture:
    """A draw from a distribution that is itself drawn from `components`."""

    components: Categorical

    def draw(self, choose: Choose) -> Any:
        return self.components.draw(choose).draw(choose)

    def chance(self, value: Any) -> float:
        weighted = zip(self.components.values, self.components.weights, strict=True)
        return sum(weight * component.chance(value) for component, weight in weighted) / sum(self.components.weights)


def any_of(components: Sequence[Distribution]) -> Mixture:
    """The mixture in which all components have the same weight."""
    return Mixture(uniform(components))


@dataclass(frozen=True)
class Independent:
    """A dictionary whose entries are drawn independently, in order."""

    entries: Mapping[Any, Distribution]

    def draw(self, choose: Choose) -> dict[Any, Any]:
        return {key: distribution.draw(choose) for key, distribution in self.entries.items()}

    def chance(self, value: Any) -> float:
        if not isinstance(value, dict) or value.keys() != self.entries.keys():
            return 0.0
        product = 1.0
        for key, distribution in self.entries.items():
            product *= distribution.chance(value[key])
            if product == 0:
                break  # a later entry's distribution may make no sense of the fields of another type
        return product


@dataclass(frozen=True)
class Subset:
    """A subset of the numbers from 1 to `size`. Each is in it with the chance 1/size, so it has one on average."""

    size: int

    def draw(self, choose: Choose) -> list[int]:
        return [number for number in range(1, self.size + 1) if choose((True, False), (1, self.size - 1))]

    def chance(self, value: Any) -> float:
        if not isinstance(value, list | tuple):
            return 0.0
        product = 1.0
        for number in range(1, self.size + 1):
            weight = 1 if number in value else self.size - 1
            product *= weight / self.size
        return product


@dataclass(frozen=True, kw_only=True)
class FieldValues:
    """Values for all the fields of one object, such as a mechanism. A drawn None leaves a field at its default."""

    fields: Fields
    domains: Mapping[str, Sequence[Any]]
    like: Values
    """The values to favour. A field that has none here favours its default."""
    root: Values
    """The setting's top-level values, on which defaults may depend."""

    def draw(self, choose: Choose) -> dict[str, Any]:
        """The drawn values that differ from their defaults. Parts are compared as spelled, so there is one spelling."""
        written = {}
        known = dict(self.root)
        for name, field in self.fields.items():
            value = self._distribution(name, known).draw(choose)
            default = field.default_in(known)
            known[name] = default if value is None else value
            if known[name] != default:
                written[name] = value
            if isinstance(known[name], NoDefault):
                break  # it is illegal whatever follows
        return written

    def chance(self, value: Any) -> float:
        if not isinstance(value, Mapping):
            return 0.0
        known = dict(self.root)
        product = 1.0
        for name, wanted in read_fields(value, self.fields, "", self.root).items():
            distribution = self._distribution(name, known)
            field_chance = distribution.chance(wanted)
            if wanted == self.fields[name].default_in(known):  # leaving the field out gives the same value
                field_chance += distribution.chance(None)
            product *= field_chance
            known[name] = wanted
        return product

    def _distribution(self, name: str, known: Values) -> Categorical:
        """The distribution of one field, given the root's values and those of the fields before it."""
        field = self.fields[name]
        if field.only_if:
            _, has_effect = field.only_if
            if not has_effect(known):
                return always(None)
        return favouring(self.like.get(name, listed_default(field)), self.domains[name])
