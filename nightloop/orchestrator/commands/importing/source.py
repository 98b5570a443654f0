"""What every reader of other trials gives: a table in that tool's own names."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nightloop.errors import InputError

MOST_TRIALS = 100_000
# The prefixes of columns, for a source that knows its parameters from its metrics.
PARAMS = "params."
METRICS = "metrics."


class Record(NamedTuple):
    """One trial. A cell that it has no value for is absent."""

    cells: Mapping[str, Any]
    state: str = ""
    """The tool's word for how it ended, if there is one."""


@dataclass(frozen=True, kw_only=True)
class Source:
    """The trials of one file, study or search."""

    name: str
    columns: list[str]
    records: list[Record]
    maximizes: Mapping[str, bool] = field(default_factory=dict)
    """For each column that the source is known to have ranked by, whether higher was better."""
    left_out: Counter[str] = field(default_factory=Counter)
    """How many trials the reader has left out, by the reason."""


def columns_of(records: list[Record]) -> list[str]:
    return list(dict.fromkeys(column for record in records for column in record.cells))


def prefixed(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values as cells. Those of a nested mapping also get cells of their own, under dotted names."""
    cells = {}
    for name, value in values.items():
        cells[f"{prefix}{name}"] = value
        if isinstance(value, dict):
            cells |= prefixed(f"{prefix}{name}.", value)
    return cells


def require_few_enough(count: int, name: str) -> None:
    if count > MOST_TRIALS:
        raise InputError(f"{name} has over {MOST_TRIALS:,} trials. Import a table of the best or the latest.")
