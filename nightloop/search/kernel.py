"""One Metropolis-Hastings update over settings. The target is proportional to exp(-score/T - λ·N)."""

import math
from dataclasses import dataclass
from typing import Any

from nightloop.models.canonical import canonical, nodes
from nightloop.models.setting import Setting
from nightloop.runs.config import Search
from nightloop.search.edits import Domains, Site, edited, sites
from nightloop.search.locks import GROUPS, site_weight


@dataclass(frozen=True)
class Move:
    site: Site
    value: Any
    probability: float


@dataclass(frozen=True)
class Kernel:
    search: Search
    context: int
    domains: Domains
    """These replace the fields' own."""

    def modes(self) -> dict[str | None, float]:
        """The weights of default mode (None) and of each group. They never depend on the state."""
        return {None: 1.0} | dict.fromkeys(GROUPS, self.search.locks.entry_weight)

    def moves(self, setting: Setting, group: str | None) -> list[Move]:
        """Pick a field by its weight, then any other value of its domain. Empty if the group binds to nothing."""
        weighted = [(site, site_weight(site.name, group, self.search.locks.weak_weight)) for site in sites(setting)]
        total = sum(weight for _, weight in weighted)
        moves = []
        for site, weight in weighted:
            others = [value for value in self.domains.get(site.name, site.field.domain) if value != site.value]
            moves += [Move(site, value, weight / total / len(others)) for value in others if weight]
        return moves

    def apply(self, setting: Setting, move: Move) -> Setting | None:
        return edited(setting, move.site, move.value, self.context)

    def hastings_ratio(self, current: Setting, proposed: Setting, move: Move, group: str | None) -> float:
        """q(proposed -> current) / q(current -> proposed), each summed over the edits of that field that get there.

        Detailed balance then holds field by field, and so for the whole kernel.
        """

        def chance(source: Setting, target: Setting) -> float:
            alike = (other for other in self.moves(source, group) if other.site.name == move.site.name)
            return sum(other.probability for other in alike if self.apply(source, other) == target)

        return chance(proposed, current) / chance(current, proposed)

    def energy(self, setting: Setting, score: float) -> float:
        return score / self.search.temperature + self.search.node_cost * nodes(canonical(setting))


def acceptance(energy_now: float, energy_proposed: float, hastings_ratio: float) -> float:
    if hastings_ratio == 0:
        return 0.0
    return math.exp(min(0.0, energy_now - energy_proposed + math.log(hastings_ratio)))
