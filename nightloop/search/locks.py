"""Lock groups: fields that the walk moves only together, and seldom."""

from nightloop.models.specs import MECHANISMS
from nightloop.models.specs.base import Lock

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
