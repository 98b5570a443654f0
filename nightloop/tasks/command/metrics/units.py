"""The unit after a metric's number. It becomes part of the name, so that `900 ms` is never compared with `1.2 s`."""

import re
from collections.abc import Mapping

from nightloop.tasks.command.metrics.readings import NUMBER

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "sec": 1, "seconds": 1, "min": 60, "h": 3600}
_BYTES = {
    "kB": 1e3,
    "KB": 1e3,
    "MB": 1e6,
    "GB": 1e9,
    "TB": 1e12,
    "KiB": 2**10,
    "MiB": 2**20,
    "GiB": 2**30,
    "TiB": 2**40,
}
_MULTIPLES = {"k": 1e3, "K": 1e3, "M": 1e6, "million": 1e6, "G": 1e9, "B": 1e9, "billion": 1e9}
_DIMENSIONS = (_SECONDS, _BYTES, _MULTIPLES)

_UNIT = "|".join(unit for dimension in _DIMENSIONS for unit in dimension)
_IS_ITSELF_A_NAME = r"[ \t]*+[:=]| [-+]?\.?[0-9]"
"""What follows `min` in `loss 0.3 min 0.1`."""
_WITH_UNIT = re.compile(
    rf"(?<=[^\W\d])(?P<value>(?:[ \t]*+[:=][ \t]*+| ++){NUMBER})"
    rf"(?P<space> )?(?P<unit>{_UNIT})(?![\w/-]|\.\w)(?(space)(?!{_IS_ITSELF_A_NAME}))"
)
_UNIT_IN_A_NAME = re.compile(rf"_({_UNIT})$")


def with_units_in_names(line: str) -> str:
    """The line with `time 45 ms` as `time_ms 45`."""
    return _WITH_UNIT.sub(_move_unit, line)


def _move_unit(match: re.Match[str]) -> str:
    suffix = f"_{match['unit']}"
    name_has_it = match.string[max(0, match.start() - len(suffix)) : match.start()].lower() == suffix.lower()
    return match["value"] if name_has_it else suffix + match["value"]


def without_unit(name: str) -> str:
    return _UNIT_IN_A_NAME.sub("", name)


def has_a_unit(name: str, metrics: Mapping[str, float]) -> bool:
    """Whether `metrics` holds this name with a unit after it, as `latency_ms` for `latency`."""
    return any(other != name and without_unit(other) == name for other in metrics)


def converted(name: str, metrics: Mapping[str, float]) -> float | None:
    """The value of a name such as `latency_ms`, if `metrics` holds it in another unit, such as `latency_s`."""
    wanted = _UNIT_IN_A_NAME.search(name)
    if wanted is None:
        return None
    dimension = next(units for units in _DIMENSIONS if wanted[1] in units)
    for unit, size in dimension.items():
        for other in (f"{without_unit(name)}_{unit}", f"{name}_{unit}"):
            if other in metrics:
                return metrics[other] * size / dimension[wanted[1]]
    return None
