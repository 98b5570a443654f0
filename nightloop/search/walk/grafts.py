"""A graft gives one setting, the host, some of the values of another, the donor.

It is a series of moves that the walk could have drawn, so it keeps to the search's domains.
"""

from collections.abc import Iterable

from nightloop.models.setting import Setting
from nightloop.search.walk.draft import Draft
from nightloop.search.walk.moves import Moves
from nightloop.search.walk.names import FIELDS, SIZES, listed_default


def differences(moves: Moves, host: Setting, donor: Setting) -> list[str]:
    """The names at which the donor has another value than the host. Where its layers differ, the commonest counts."""
    host_sites = moves.sites(host)
    donor_sites = moves.sites(donor)
    shared = [name for name in host_sites if name in donor_sites and not name.endswith(".override")]
    return [name for name in shared if host_sites[name][0].current != donor_sites[name][0].current]


def additions(moves: Moves, host: Setting, donor: Setting) -> list[str]:
    """The names of what the donor has turned on, and the host has left at its default. Sizes are not among them."""
    host_sites = moves.sites(host)
    fields = [name for name in differences(moves, host, donor) if name in FIELDS and name not in SIZES]
    return [name for name in fields if host_sites[name][0].current == listed_default(FIELDS[name])]


def graft(moves: Moves, host: Setting, donor: Setting, names: Iterable[str]) -> Setting:
    """The host with the donor's values at these names, as far as that is legal."""
    left = list(names)
    # One value may be legal only after another, as a table's width is once there is a table.
    while left:
        refused = []
        for name in left:
            if grafted := _with_value_of(moves, host, donor, name):
                host = grafted
            else:
                refused.append(name)
        if refused == left:
            break
        left = refused
    return host


def _with_value_of(moves: Moves, host: Setting, donor: Setting, name: str) -> Setting | None:
    """The setting that is one move from the host, and has the donor's value at this name."""
    if name not in moves.sites(host) or name not in moves.sites(donor):
        return None
    site = moves.sites(host)[name][0]
    wanted = moves.sites(donor)[name][0].current
    if site.current == wanted or not moves.domains.holds(name, wanted):
        return None
    # A field takes the wanted value itself. A type comes with all its fields, and a depth with its layers.
    for value in (wanted, *site.values_towards(Draft.of(donor))):
        edited = moves.edited(site, value) if site.distribution.chance(value) else None
        if edited and any(other.current == wanted for other in moves.sites(edited).get(name, ())):
            return edited
    return None
