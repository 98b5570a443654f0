"""The moves from one design to another, and how likely each is to be proposed."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from typing import Any

from nightloop.config.constraints import SIZE_METRICS, Constraint
from nightloop.config.defaults import Sizes
from nightloop.config.loop_yaml import Locks
from nightloop.config.recipe import Params, Value
from nightloop.config.space import Space, is_among
from nightloop.models.fields import SettingError, Values
from nightloop.models.parse import parse
from nightloop.models.setting import Setting
from nightloop.models.size import size
from nightloop.models.specs.frame import ROOT
from nightloop.runs.code.store import Code
from nightloop.runs.ledger.records import Candidate
from nightloop.search.design import Design
from nightloop.search.walk.connection_edits import connection_sites
from nightloop.search.walk.distributions import Categorical, Choose, uniform
from nightloop.search.walk.domains import Domains, editable_parameters, editable_settings, read_domains
from nightloop.search.walk.draft import Draft
from nightloop.search.walk.editor import Editor
from nightloop.search.walk.field_edits import field_sites
from nightloop.search.walk.locks import read_groups
from nightloop.search.walk.sites import Site
from nightloop.search.walk.size_edits import DepthEdit, LoopsEdit

ENTRIES_PER_SETTING = 8
"""How many edits and lists of names are cached for each setting whose sites are."""


@dataclass(frozen=True, kw_only=True)
class Move:
    """One edit that leads from a design to another."""

    name: str
    """The name that it edits."""
    source: Design
    target: Design


@dataclass(frozen=True)
class _Hashable:
    """A value that may hold lists and dictionaries, made fit to be a cache's key."""

    text: str
    value: Any = field(compare=False)


class Moves:
    """The walk's proposal distribution.

    A move picks a name by its weight in the present mode, then one site of that name, and then a value from the
    site's distribution. A mode is a lock group's name, or None for default mode. Only caches change after construction.
    """

    def __init__(
        self,
        locks: Locks,
        starts: Iterable[Design],
        context: int,
        *,
        space: Space | None = None,
        wiring: Values | None = None,
        larger_sizes: Sizes | None = None,
        constraints: Iterable[Constraint] = (),
        donors: Mapping[str, Setting] | None = None,
        cached_settings: int = 512,
    ) -> None:
        """Given a command's `space`, the moves edit its parameters. Otherwise they edit a model's setting.

        `wiring` has the sizes of the task's connectome, without which no move brings in a mechanism that needs one.
        """
        if space is None:
            editable = editable_settings(wired=bool(wiring), larger_sizes=larger_sizes)
        else:
            editable = editable_parameters(space)
        self.domains = read_domains(editable, locks.domains, _start_values(starts))
        self.groups = read_groups(locks, self.domains)
        self.modes = Categorical([None, *self.groups], [1.0] + [locks.entry_weight] * len(self.groups))
        """The distribution of the next mode."""
        self.inner_steps = locks.inner_steps
        """How many steps the walk takes in a lock group's mode."""
        self.donors = donors or {}
        """By their names, settings that are known to be good, whose parts `auto` may graft onto others."""

        self._constraints = [constraint for constraint in constraints if constraint.metric in SIZE_METRICS]
        self._context = context
        self._space = space or {}
        self._wiring = wiring or {}
        self._weak_weight = locks.weak_weight
        self._locked = set[str]().union(*(lock.members + lock.weak for lock in self.groups.values()))
        self._parameters = [name for name in self.domains.parameters if len(self.domains.values.get(name, ())) > 1]

        self._designs: dict[str, Design] = {}
        self._cached_sites = lru_cache(cached_settings)(self._editable_sites)
        self._cached_names = lru_cache(ENTRIES_PER_SETTING * cached_settings)(self._weighted_names)
        self._cached_edit = lru_cache(ENTRIES_PER_SETTING * cached_settings)(self._edit)
        self._cached_parse = lru_cache(ENTRIES_PER_SETTING * cached_settings)(self._parse)

    def design(self, candidate: Candidate) -> Design:
        """The candidate's design. Its setting is parsed only once."""
        if candidate.id not in self._designs:
            self._designs[candidate.id] = Design.of(candidate)
        return self._designs[candidate.id]

    def can_leave(self, design: Design) -> bool:
        """Whether every value is in its domain. No move leads back to one that is not, so none leads away."""
        return all(self.domains.holds(name, value) for name, value in _values_of(design, self.domains))

    def keeps_constraints(self, design: Design) -> bool:
        """Whether its size is within `task.constraints`. Only a trial can tell that of code, and of other metrics."""
        return self.size_excess(design) == 0

    def size_excess(self, design: Design) -> float:
        """By how much its size breaks the constraints, as a share of that size."""
        if not self._constraints or isinstance(design.setting, Code):
            return 0.0
        own = size(design.setting, self._context)
        measured = {"parameters": own.parameters + own.memory_entries, "flops": own.flops}
        return sum(max(0, bound.excess(measured[bound.metric])) / measured[bound.metric] for bound in self._constraints)

    def sites(self, setting: Setting | Code) -> Mapping[str, list[Site]]:
        """The setting's editable sites, by their names. The first of a name is that of the commonest part."""
        return self._cached_sites(setting)

    def edited(self, site: Site, value: Any) -> Setting | None:
        """The setting with this value at the site, or None if that is illegal."""
        return self._cached_edit(site, _Hashable(repr(value), value))

    def changed(self, first: Design, second: Design) -> set[str]:
        """The names that both designs have, with different values."""
        before = self._spelled_values(first)
        after = self._spelled_values(second)
        return {name for name in before.keys() & after.keys() if before[name] != after[name]}

    def names(self, design: Design, mode: str | None) -> Categorical:
        """The distribution of the name that a step in this mode edits."""
        parameters = tuple(name for name in self._parameters if name in design.params)
        return self._cached_names(design.setting, parameters, mode)

    def propose(self, design: Design, mode: str | None, choose: Choose) -> Move | None:
        """A random move, or None if the mode has nothing to edit here or the result is illegal.

        An illegal result is not repaired, since that would change the distribution.
        """
        names = self.names(design, mode)
        if not names.values:
            return None
        return self.move_at(names.draw(choose), design, choose)

    def move_at(self, name: str, design: Design, choose: Choose) -> Move | None:
        """A random move that edits this name, which the design must have, or None if the result is illegal."""
        if name in self._parameters:
            return self._parameter_move(name, design, choose)
        return self._setting_move(name, design, choose)

    def chance(self, name: str, source: Design, target: Design, mode: str | None) -> float:
        """The probability that `propose` leads from `source` to `target` by editing this name, in whichever way."""
        names = self.names(source, mode)
        if name not in names.values:
            return 0.0
        if name in self._parameters:
            return names.chance(name) * self._parameter_chance(name, source.params, target.params)
        assert isinstance(target.setting, Setting)
        sites = self._cached_sites(source.setting)[name]
        return names.chance(name) * self._summed_chance(sites, target.setting) / len(sites)

    def _parameter_move(self, name: str, design: Design, choose: Choose) -> Move:
        """A new value for one parameter. Conditional ones come and go in the same move as what they depend on."""
        current = design.params[name]
        value = uniform(self.domains.others(name, current)).draw(choose)
        params = {**design.params, name: value}
        for other, dimension in self._space.items():
            if not dimension.applies(params):
                params.pop(other, None)
            elif other not in params:
                params[other] = uniform(self.domains.values[other]).draw(choose)
        target = Design(design.setting, params)
        return Move(name=name, source=design, target=target)

    def _parameter_chance(self, name: str, source: Params, target: Params) -> float:
        """The probability of drawing the target's value of this parameter, and of each that it brings in."""
        drawn_from: dict[str, Sequence[Value]] = {name: self.domains.others(name, source[name])}
        for new in target.keys() - source.keys():
            drawn_from[new] = self.domains.values[new]
        if not all(is_among(target[drawn], values) for drawn, values in drawn_from.items()):
            return 0.0
        return prod(1 / len(drawn_from[drawn]) for drawn in sorted(drawn_from))

    def _setting_move(self, name: str, design: Design, choose: Choose) -> Move | None:
        site = uniform(self._cached_sites(design.setting)[name]).draw(choose)
        value = site.distribution.draw(choose)
        setting = self.edited(site, value)
        if setting is None or setting.id == design.setting.id:
            return None
        target = Design(setting, design.params)
        return Move(name=name, source=design, target=target)

    def _summed_chance(self, sites: list[Site], target: Setting) -> float:
        """The sum, over the sites, of the probability of drawing a value there that gives the target."""
        draft = Draft.of(target)
        total = 0.0
        for site in sites:
            for value in _distinct(site.values_towards(draft)):
                chance = site.distribution.chance(value)
                if chance and self.edited(site, value) == target:
                    total += chance
        return total

    def _spelled_values(self, design: Design) -> dict[str, set[str]]:
        """For each editable name, the values that the design has at its sites."""
        spelled = {}
        for name, sites in self._cached_sites(design.setting).items():
            spelled[name] = {repr(site.current) for site in sites}
        for name, value in design.params.items():
            spelled[name] = {repr(value)}
        return spelled

    def _editable_sites(self, setting: Setting | Code) -> Mapping[str, list[Site]]:
        by_name: dict[str, list[Site]] = {}
        for site in _sites_of(setting, self.domains):
            if site.editable:
                by_name.setdefault(site.name, []).append(site)
        return by_name

    def _weighted_names(self, setting: Setting | Code, parameters: tuple[str, ...], mode: str | None) -> Categorical:
        names = [name for name in [*self._cached_sites(setting), *parameters] if self._weight(name, mode)]
        return Categorical(names, [self._weight(name, mode) for name in names])

    def _weight(self, name: str, mode: str | None) -> float:
        """Default mode edits the names that are in no group. A group's mode edits its members and its weak names."""
        if mode is None:
            return 0.0 if name in self._locked else 1.0
        if name in self.groups[mode].members:
            return 1.0
        if name in self.groups[mode].weak:
            return self._weak_weight
        return 0.0

    def _edit(self, site: Site, hashable: _Hashable) -> Setting | None:
        document = site.apply(hashable.value).document()
        if document.get("max_len") == self._context and self._context > ROOT["max_len"].default:
            del document["max_len"]  # the task put it there, and will again if positions stay learned
        return self._cached_parse(json.dumps(document))

    def _parse(self, text: str) -> Setting | None:
        try:
            return parse(json.loads(text), context=self._context, wiring=self._wiring)
        except SettingError:
            return None


def _sites_of(setting: Setting | Code, domains: Domains) -> Iterator[Site]:
    """Every site of a setting, editable or not. Code has none. Their order decides what a random draw picks."""
    if isinstance(setting, Code):
        return
    editor = Editor(draft=Draft.of(setting), root=setting.root, domains=domains)
    yield from field_sites(editor)
    yield LoopsEdit(editor).site()
    for index, stack in enumerate(editor.draft.stacks):
        if "operation" not in stack.slots:
            yield DepthEdit(editor, index).site()
        if stack.layered:
            yield from connection_sites(editor, index, setting.loops[index])


def _values_of(design: Design, domains: Domains) -> Iterator[tuple[str, Any]]:
    """The name and the present value of each of the design's sites and parameters."""
    for site in _sites_of(design.setting, domains):
        yield site.name, site.current
    yield from design.params.items()


def _start_values(starts: Iterable[Design]) -> Iterator[tuple[str, Any]]:
    """The start candidates' values. The search's own domains are built from them, so the usual ones find the sites."""
    usual_domains = read_domains(editable_settings(), written={}, start_values=())
    for start in starts:
        yield from _values_of(start, usual_domains)


def _distinct(values: Iterable[Any]) -> list[Any]:
    """The values without repeats. They need not be hashable."""
    distinct = []
    for value in values:
        if value not in distinct:
            distinct.append(value)
    return distinct
