"""The metrics of a language model that are known before it is trained."""

from collections.abc import Iterable, Mapping

from nightloop.config.constraints import MEMORY_ENTRIES, SIZE_METRICS, Constraint, first_breach
from nightloop.models.setting import Setting
from nightloop.models.size import size


def sizes_of_setting(setting: Setting, context: int) -> dict[str, float]:
    """Its parameters, and its FLOPs for one token, forward, in a window of so many inputs."""
    measured = size(setting, context)
    sizes: dict[str, float] = {"parameters": measured.parameters, "flops": measured.flops}
    if measured.memory_entries:
        sizes[MEMORY_ENTRIES] = measured.memory_entries
    return sizes


def size_breach(constraints: Iterable[Constraint], sizes: Mapping[str, float]) -> str | None:
    """How a model of these sizes breaks a constraint on them, in words, if it does. A model file has no `flops`."""
    on_size = [constraint for constraint in constraints if constraint.metric in SIZE_METRICS]
    if any(constraint.metric not in sizes for constraint in on_size):
        return "task.constraints bounds flops, which can be counted only for a setting, and not for a model file"
    breach = first_breach(on_size, sizes)
    if breach is None and MEMORY_ENTRIES in sizes:
        # Whoever bounds the parameters wants a small model, and a memory may be far larger than they are.
        breach = first_breach(on_size, {**sizes, "parameters": sizes["parameters"] + sizes[MEMORY_ENTRIES]})
        return breach and f"{breach}, if the entries of recall's memory are counted"
    return breach
