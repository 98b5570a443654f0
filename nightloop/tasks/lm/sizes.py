"""The constraints on a model's size, which are checked before it is trained."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from nightloop.config.constraints import Constraint
from nightloop.models.canonical import canonical
from nightloop.models.fields import SettingError, Values
from nightloop.models.parse import parse
from nightloop.models.setting import Setting
from nightloop.runs.code.store import Code
from nightloop.tasks.base import NamedDesign
from nightloop.training.sizes import size_breach, sizes_of_setting

WIDTHS = ("d_model", "hidden_dim", "bigram_dim", "bigram_buckets")
WIDTH_STEP = 8
MEMORY_FIELDS = ("memory_rows", "memory_slots", "memory_orders")
SHARES = (1, 7 / 8, 3 / 4, 5 / 8, 1 / 2, 3 / 8, 1 / 4, 3 / 16, 1 / 8, 1 / 16)
"""The shares of its width at which a start candidate that is too large is tried."""


def within_constraints(start: NamedDesign, constraints: Iterable[Constraint], demands: Values) -> NamedDesign | None:
    """The start candidate if its size is allowed, or else the widest narrower one that is, if there is one.

    A model file is left as it is, since its size is known only once it has been built.
    """
    setting = start.design.setting
    if isinstance(setting, Code) or not breach_of(setting, constraints, demands):
        return start
    for narrower in _narrower_settings(setting, demands):
        if not breach_of(narrower, constraints, demands):
            name = f"{start.name}-d{narrower.root['d_model']}"
            return NamedDesign(name, replace(start.design, setting=narrower))
    return None


def breach_of(setting: Setting, constraints: Iterable[Constraint], demands: Values) -> str | None:
    return size_breach(constraints, sizes_of_setting(setting, demands["context"]))


def _narrower_settings(setting: Setting, demands: Values) -> Iterator[Setting]:
    """Ever narrower settings. None has a memory, which would outweigh all the rest."""
    document = {name: value for name, value in canonical(setting).items() if name not in MEMORY_FIELDS}
    document["d_model"] = setting.root["d_model"]
    for share in SHARES:
        try:
            yield parse(_narrowed(document, share), **demands)
        except SettingError:  # its heads may not divide that width
            continue


def _narrowed(part: Any, share: float) -> Any:
    if isinstance(part, list):
        return [_narrowed(item, share) for item in part]
    if not isinstance(part, dict):
        return part
    narrowed = {name: _narrowed(value, share) for name, value in part.items()}
    for name in WIDTHS:
        if isinstance(part.get(name), int):
            narrowed[name] = WIDTH_STEP * max(1, round(share * part[name] / WIDTH_STEP))
    return narrowed
