"""Lock groups: names that the walk edits only together, and seldom, and where each of them is in a setting."""

from collections.abc import Iterator, Mapping
from typing import Any

from nightloop.config.fields import BadKeyError
from nightloop.config.loop_yaml import Locks
from nightloop.config.yaml_file import Key
from nightloop.models.canonical import Json, canonical
from nightloop.models.fields import path_text
from nightloop.models.setting import Setting
from nightloop.models.specs import CELLS, MECHANISMS, OPERATIONS
from nightloop.models.specs.base import Lock, Mechanism
from nightloop.models.specs.frame import CACHE_SHARES, EXTRAS
from nightloop.search.walk.domains import Domains
from nightloop.search.walk.names import NAMES, OWNERS, PARAMETERS, WRITTEN_AS, names_matching

Groups = Mapping[str, Lock]
"""Lock groups, by their names."""

_FRAME_GROUPS: Groups = {
    "scale": Lock(
        members=("root.d_model", "layer_loop.iteration", "time_loop.cells"),
        weak=("layer_loop.share_weights",),
    ),
    "overrides": Lock(members=("A.override", "M.override"), weak=("cell.override",)),
    "sharing": Lock(
        members=("layer_loop.share_weights", "share.attn_weights", "share.mlp_weights"),
        weak=tuple(f"share.{resource}" for resource in CACHE_SHARES),
    ),
    "recurrence": Lock(members=("layer_loop.repeats",), weak=("layer_loop.repeat_untie",)),
    "residual": Lock(
        members=("layer_loop.residual",),
        weak=("mhc.streams", "mhc.sinkhorn_iters", "attnres.block_size"),
    ),
    "over-encoding": Lock(
        members=("layer_loop.over-encoding", "over-encoding.layers"),
        weak=tuple(f"over-encoding.{key}" for key in OWNERS["over-encoding"]),
    ),
}


def _mechanism_groups() -> Groups:
    """The groups that the mechanisms declare, with each one's name put before its fields."""
    groups = {}
    for owner, spec in MECHANISMS.items():
        for name, lock in spec.locks.items():
            groups[f"{owner}.{name}"] = Lock(
                members=tuple(f"{owner}.{key}" for key in lock.members),
                weak=tuple(f"{owner}.{key}" for key in lock.weak),
            )
    return groups


BUILTIN: Groups = {**_FRAME_GROUPS, **_mechanism_groups()}


def read_groups(locks: Locks, domains: Domains) -> Groups:
    """The built-in groups, and the user's: beside those, or in the place of one with the same name."""
    groups: dict[str, Lock] = {}
    edits_settings = domains.names == NAMES
    if locks.builtin and edits_settings:
        groups.update(BUILTIN)
    for name, written in locks.groups.items():
        key = ("search", "locks", "groups", name)
        groups[name] = Lock(
            members=_read_names(written.members, (*key, "members"), domains),
            weak=_read_names(written.weak_lock, (*key, "weak_lock"), domains),
        )
    return groups


def _read_names(patterns: list[str], key: Key, domains: Domains) -> tuple[str, ...]:
    without_values = set(domains.parameters) - domains.values.keys()
    names = []
    for index, pattern in enumerate(patterns):
        matching = _members_of(pattern, domains) or names_matching(pattern, (*key, index), domains.names)
        usable = [name for name in matching if name not in without_values]
        if not usable:
            raise BadKeyError((*key, index), f"the walk has no values for {pattern}. List them in search.locks.domains")
        names += usable
    return tuple(names)


def _members_of(group: str, domains: Domains) -> list[str]:
    """The members of the built-in group that has this name. There are none if it is no group's name."""
    lock = BUILTIN.get(group.lower(), Lock(members=()))
    return [name for name in lock.members if name in domains.names]


def bound_paths(setting: Setting, groups: Groups) -> dict[str, dict[str, Any]]:
    """The groups that bind to something in this setting, with the JSON paths of their `members` and `weak` names.

    Under `names`, each has those two again, as the paths of each name.
    """
    paths: dict[str, list[str]] = {}
    for name, path in dict.fromkeys(_locate_names(setting)):
        paths.setdefault(name, []).append(path)
    bound = {}
    for group, lock in groups.items():
        members = {name: paths[name] for name in lock.members if name in paths}
        weak = {name: paths[name] for name in lock.weak if name in paths and name not in members}
        if members or weak:
            names = {"members": members, "weak": weak}
            bound[group] = {"members": _all_paths(members), "weak": _all_paths(weak), "names": names}
    return bound


def _all_paths(paths_by_name: Mapping[str, list[str]]) -> list[str]:
    return list(dict.fromkeys(path for paths in paths_by_name.values() for path in paths))


_Place = tuple[str | int, ...]
"""The keys and indices that lead to a place in a setting's JSON."""
_Located = Iterator[tuple[str, str]]
"""Names of the walk, each with the path of a place that it edits."""


def _locate_names(setting: Setting) -> _Located:
    for name in PARAMETERS:
        yield name, name
    yield from _locate_fields("root", ())
    yield "forward.loops", "forward"
    for index, operation in enumerate(canonical(setting)["forward"]):
        [(kind, written)] = operation.items()
        place = ("forward", index, kind)
        yield from _locate_fields(kind, place)
        yield from _locate_body(written.get("body", []), place)
        if kind in OPERATIONS:
            yield from _locate_fields("operation", place)
        if kind == "layer_loop":
            yield from _locate_connections(written, place)


def _locate_fields(owner: str, place: _Place) -> _Located:
    for key in OWNERS[owner]:
        yield f"{owner}.{key}", path_text([*place, WRITTEN_AS.get(key, key)])


def _locate_body(body: list[Json], loop: _Place) -> _Located:
    specs = CELLS if loop[-1] == "time_loop" else MECHANISMS
    for position, item in enumerate(body):
        spec = specs[item["type"]]
        yield from _locate_fields(item["type"], (*loop, "body", position))
        yield from _locate_fields(spec.slot, (*loop, "body", position))
        yield f"{spec.slot}.override", path_text([*loop, "body"])
        for resource in _shareable(spec):
            yield f"share.{resource}", path_text([*loop, "share", resource])


def _shareable(spec: Mechanism) -> tuple[str, ...]:
    """What layers that have this mechanism can share."""
    if spec.slot == "A":
        return ("attn_weights", *spec.caches)
    if spec.slot == "M":
        return ("mlp_weights",)
    return ()


def _locate_connections(written: Json, loop: _Place) -> _Located:
    """The names of a layer loop's extras, repeats, residual and over-encoding."""
    for extra in EXTRAS:
        if extra in written:
            yield from _locate_fields(extra, (*loop, extra))
    if "execution" in written:
        yield "layer_loop.repeat_untie", path_text([*loop, "repeat_untie"])
    if residual := written.get("residual"):
        residual_type = residual if isinstance(residual, str) else residual["type"]
        yield from _locate_fields(residual_type, (*loop, "residual"))
    if "over-encoding" in written:
        yield from _locate_fields("over-encoding", (*loop, "over-encoding"))
        yield "over-encoding.layers", path_text([*loop, "over-encoding", "layers"])
