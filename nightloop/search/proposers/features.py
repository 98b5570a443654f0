"""A setting as named numbers, so that the surrogate can tell how alike two settings are. A missing feature is 0.

The features' names are stored, as the keys of the surrogate's hyperparameters.
"""

import math
from collections import defaultdict
from functools import lru_cache
from typing import Any

from nightloop.config.space import is_number
from nightloop.models.fields import Field, Values
from nightloop.models.setting import LayerLoop, Loop, Setting
from nightloop.models.size import size
from nightloop.search.model.encoding import NUMBER_AS_CATEGORY
from nightloop.search.walk.names import OWNERS
from nightloop.search.walk.sites import spell

Features = dict[str, float]

LOG_UNIT = math.log(8)
"""A size that is eight times another is as far from it as a flag's two values are from each other."""
UNTIED_UNIT = 4
"""So many matrices that a repeated layer has of its own count as much as a flag."""


@lru_cache(16384)
def setting_features(setting: Setting, context: int) -> Features:
    """The features of a model. Those of one layer are weighted by its share of all layers."""
    features: Features = defaultdict(float)
    _add_fields(features, "root", setting.root)
    _add_fields(features, "lm_head", setting.head)
    layers = sum(_layer_count(loop) for loop in setting.loops)
    for loop in setting.loops:
        for item in loop.items:
            features[item.type] += 1 / layers
            _add_fields(features, item.spec.slot, {"norm": item.norm}, weight=1 / layers)
            _add_fields(features, item.type, item.values, weight=1 / layers)
        if isinstance(loop, LayerLoop):
            _add_layer_loop(features, loop, layers)
    nonzero = {name: value for name, value in features.items() if value}

    # Under a time budget the totals explain much, whichever fields they come from.
    model_size = size(setting, context)
    totals = {"layers": layers, "parameters": model_size.parameters, "flops": model_size.flops}
    return nonzero | {name: math.log(max(total, 1)) / LOG_UNIT for name, total in totals.items()}


def _layer_count(loop: Loop) -> int:
    if isinstance(loop, LayerLoop):
        return loop.depth
    return len(loop.items)


def _add_layer_loop(features: Features, loop: LayerLoop, layers: int) -> None:
    """Add the features of how a loop's layers are connected. `layers` counts those of the whole model."""
    _add_fields(features, "layer_loop", {"residual": loop.residual["type"], "iteration": loop.depth})
    _add_fields(features, loop.residual["type"], loop.residual)
    features["repeats"] += (len(loop.execution) - loop.depth) / layers
    features["untied"] += len(loop.untied) / UNTIED_UNIT
    for resource, groups in loop.share.items():
        consumers = sum(len(group) - 1 for group in groups)
        features[resource] += consumers / layers
    if loop.injection:
        features["over-encoding"] += math.sqrt(len(loop.injection.before))
        _add_fields(features, "over-encoding", loop.injection.item.values)
    for name, item in loop.extras.items():
        features[f"layer_loop.{name}"] += 1
        _add_fields(features, name, item.values)


def _add_fields(features: Features, owner: str, values: Values, weight: float = 1.0) -> None:
    """Add the features of those of an owner's fields that the walk can edit."""
    for key, field in OWNERS[owner].items():
        if field.domain and key in values:
            _add_field(features, f"{owner}.{key}", field, values[key], weight)


def _add_field(features: Features, name: str, field: Field, value: Any, weight: float) -> None:
    """Add one field: a size by its logarithm, and any other value as a category unless it is the default."""
    sizes = [listed for listed in field.domain if _is_size(listed)]
    if _is_size(value) and sizes:
        middle = math.sqrt(sizes[0] * sizes[-1])
        features[name] += weight * math.log(value / middle) / LOG_UNIT
        features[f"{name}={value}"] += weight * NUMBER_AS_CATEGORY

    if value == field.default:
        return
    if not _is_size(value):
        features[f"{name}={spell(value)}"] += weight
    elif field.default == 0:  # a size that is 0 by default also turns something on
        features[f"{name}=true"] += weight


def _is_size(value: Any) -> bool:
    return is_number(value) and value > 0
