"""The building blocks of sites: listed values, the fields of an object, and the distributions of new parts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from nightloop.models.fields import Values
from nightloop.search.walk.distributions import (
    Categorical,
    Distribution,
    FieldValues,
    Independent,
    Mixture,
    always,
    any_of,
    favouring,
    uniform,
)
from nightloop.search.walk.domains import Domains
from nightloop.search.walk.draft import Draft, Part
from nightloop.search.walk.names import FIELDS, OWNERS, listed_default
from nightloop.search.walk.sites import Site, listed_site


@dataclass(frozen=True, kw_only=True)
class Editor:
    """Makes sites in one draft, within the search's domains."""

    draft: Draft
    root: Values
    """Every top-level value of the setting, defaults included, since other fields' defaults depend on them."""
    domains: Domains

    def choice_site(self, name: str, current: Any, apply: Callable[[Any], Draft]) -> Site:
        """The site whose next value is any other in the name's domain."""
        return listed_site(name, current, self.domains.others(name, current), apply)

    def field_sites(self, owner: str, stated: Values, apply: Callable[[Values], Draft]) -> Iterator[Site]:
        """A site for each of an object's fields. `stated` has those that are no defaults, and `apply` replaces them."""

        def with_field(key: str, value: Any) -> Draft:
            changed = {**stated, key: value}
            return apply({name: kept for name, kept in changed.items() if kept is not None})

        for key, field in OWNERS[owner].items():
            name = f"{owner}.{key}"
            if name not in FIELDS or name == "root.norm":  # that one is stored in the parts
                continue
            current = stated.get(key, listed_default(field))
            yield self.choice_site(name, current, partial(with_field, key))

    def new_fields(self, owner: str, like: Values | None = None) -> FieldValues:
        """The distribution of all the fields of a new object. It favours the values in `like`, or else defaults."""
        return FieldValues(fields=OWNERS[owner], domains=self.domains.of(owner), like=like or {}, root=self.root)

    def types(self, slot: str) -> list[str]:
        """The mechanisms that may fill a slot."""
        return [name for name in self.domains.values[f"{slot}.type"] if name != "none"]

    def new_part(self, slot: str, types: Sequence[str], like: Part) -> Distribution:
        """The distribution of a part of one of these types, with all its fields and its norm."""
        norm = favouring(like["norm"], self.domains.values[f"{slot}.norm"])
        by_type = [
            Independent({"type": always(name), "fields": self.new_fields(name, like["fields"]), "norm": norm})
            for name in types
        ]
        return any_of(by_type)

    def replacement_part(self, index: int, slot: str, part: Part) -> Distribution:
        """The distribution of what one layer may have instead of `part`.

        Half of the time that is the part of another layer, if any differs. Otherwise it is a variant of `part`, or
        any part at all, with equal chances.
        """
        variant = self.new_part(slot, [part["type"]], like=part)
        anything = self.new_part(slot, self.types(slot) or [part["type"]], like=part)
        in_use = [use.part for use in self.draft.stacks[index].distinct_parts(slot) if use.part != part]
        if not in_use:
            return any_of([variant, anything])
        return Mixture(Categorical([variant, anything, uniform(in_use)], [1, 1, 2]))
