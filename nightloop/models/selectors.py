"""Layer selectors: numbers, and `array(start, step[, count])`, which is matched and never evaluated."""

import re
import reprlib

from nightloop.models.fields import SettingError, read_list
from nightloop.models.specs.frame import MAX_LAYERS

_NUMBER = r"\s*([1-9][0-9]{0,5})\s*"
_ARRAY = re.compile(rf"\s*array\s*\({_NUMBER},{_NUMBER}(?:,{_NUMBER})?\)\s*", re.IGNORECASE)


def select(written: object, depth: int, path: str, unit: str = "layer") -> list[int]:
    """The layers that `written` names, counted from 1, in the order given."""
    layers: list[int] = []
    for selector in read_list(written if isinstance(written, list) else [written], path, 2 * MAX_LAYERS):
        for layer in _expand(selector, depth, path):
            if layer > depth:
                mend = "Remove it, or raise iteration."
                raise SettingError(path, f"{unit} {layer} is past the last {unit}, {depth}", mend)
            if layer in layers:
                raise SettingError(path, f"{unit} {layer} is named twice", "Name it once.")
            layers.append(layer)
    return layers


def _expand(selector: object, depth: int, path: str) -> range:
    if type(selector) is int and selector > 0:
        return range(selector, selector + 1)
    if isinstance(selector, str) and (match := _ARRAY.fullmatch(selector)):
        start, step = int(match[1]), int(match[2])
        end = start + step * int(match[3]) if match[3] else max(start, depth) + 1
        return range(start, end, step)
    mend = 'Write a layer from 1 up, "array(start,step)" or "array(start,step,count)".'
    raise SettingError(path, f"{reprlib.repr(selector)} is not a selector", mend)
