"""A site is one place in one setting that a move can change."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from nightloop.models.fields import Values
from nightloop.search.walk.distributions import Distribution, uniform
from nightloop.search.walk.draft import Draft


def spell(value: Any) -> str:
    """A value as an edit's description shows it."""
    if value is None:
        return "default"
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"))


def spell_part(part: Values) -> str:
    """A type with its stated fields, as in `kda(n_heads=4)`."""
    stated = ", ".join(f"{key}={spell(value)}" for key, value in part["fields"].items())
    return f"{part['type']}({stated})" if stated else part["type"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Site:
    """One editable place: its present value, how to draw another, and how to apply that."""

    name: str
    """Its key in `Domains` and in the lock groups. Several sites of a setting may have the same."""
    current: Any
    """The present value, as its domain lists it."""
    editable: bool
    """Whether there is anything else to try."""
    make_distribution: Callable[[], Distribution]
    """Builds the distribution of the next value. It is called only when needed, as a step uses one site of many."""
    apply: Callable[[Any], Draft]
    """Gives the setting with a drawn value in place."""
    values_towards: Callable[[Draft], Iterable[Any]]
    """Gives values among which are all that lead to a given setting. The distribution may be too large to list."""

    @cached_property
    def distribution(self) -> Distribution:
        return self.make_distribution()


def listed_site(name: str, current: Any, others: Sequence[Any], apply: Callable[[Any], Draft]) -> Site:
    """A site whose next value is any of `others`, with equal chances."""
    return Site(
        name=name,
        current=current,
        editable=bool(others),
        make_distribution=partial(uniform, others),
        apply=apply,
        values_towards=lambda target: others,
    )
