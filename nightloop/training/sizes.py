"""The metrics of a language model that are known before it is trained."""

from collections.abc import Iterable, Mapping

from nightloop.config.constraints import SIZE_METRICS, Constraint, first_breach
from nightloop.models.setting import Setting
from nightloop.models.size import size


def sizes_of_setting(setting: Setting, context: int) -> dict[str, float]:
    """Its parameters, and its FLOPs for one token, forward, in a window of so many inputs."""
    measured = size(setting, context)
    return {"parameters": measured.parameters, "flops": measured.flops}


def size_breach(constraints: Iterable[Constraint], sizes: Mapping[str, float]) -> str | None:
    """How a model of these sizes breaks a constraint on them, in words, if it does. A model file has no `flops`."""
    on_size = [constraint for constraint in constraints if constraint.metric in SIZE_METRICS]
    if any(constraint.metric not in sizes for constraint in on_size):
        return "task.constraints bounds flops, which can be counted only for a setting, and not for a model file"
    return first_breach(on_size, sizes)
