"""Lock groups: fields that the walk moves only together, and seldom."""

from nightloop.models.setting import Setting
from nightloop.models.specs import MECHANISMS
from nightloop.models.specs.base import Lock
from nightloop.search.edits import sites

GROUPS: dict[str, Lock] = {
    "scale": Lock(members=("root.d_model", "layer_loop.iteration"), weak=("layer_loop.share_weights",))
} | {
    f"{owner}.{name}": Lock(
        members=tuple(f"{owner}.{key}" for key in lock.members), weak=tuple(f"{owner}.{key}" for key in lock.weak)
    )
    for owner, spec in MECHANISMS.items()
    for name, lock in spec.locks.items()
}
_LOCKED = {name for lock in GROUPS.values() for name in lock.members + lock.weak}


def site_weight(site_name: str, group: str | None, weak_weight: float) -> float:
    """How likely a step is to pick this field: inside `group`, or in default mode if that is None."""
    if group is None:
        return float(site_name not in _LOCKED)
    return 1.0 if site_name in GROUPS[group].members else weak_weight * (site_name in GROUPS[group].weak)


def bound_paths(setting: Setting) -> dict[str, dict[str, list[str]]]:
    """The groups that bind to something in this setting, with the JSON paths of their members and weak fields."""
    bound: dict[str, dict[str, list[str]]] = {}
    own_sites = sites(setting)
    for group, lock in GROUPS.items():
        for site in own_sites:
            if site.name in lock.members + lock.weak:
                paths = bound.setdefault(group, {"members": [], "weak": []})
                paths["members" if site.name in lock.members else "weak"].append(site.path)
    return bound
