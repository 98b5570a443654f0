"""A short guide to the setting language, written from the field definitions so that it is never out of date."""

import json
from collections.abc import Collection, Iterator

from nightloop.models.fields import REQUIRED, Choice, Field, Fields, Flag
from nightloop.models.specs import MECHANISMS
from nightloop.models.specs.frame import LAYER_LOOP, LM_HEAD, NORM, ROOT, WIRING
from nightloop.models.specs.residuals import RESIDUALS

_INTRODUCTION = (
    "The setting language. A layer_loop's body lists a mixer and then an MLP-like item, each as "
    '{"type": NAME, FIELD: VALUE}. Only fields with a * are required. A number after ~ is a usual value. '
    'A further item with "layers": [N, ...] takes the place of the first of its kind in those layers.'
)
_PLACES = {
    "A": "Mixer",
    "M": "MLP-like",
    "operation": "A key in forward, before lm_head:",
    "attachment": "A key of a layer_loop:",
}


def language_guide(most_bytes: float, in_use: Collection[str], has_wiring: bool) -> str:
    """Return as much of the guide as fits. The mechanisms that are in use come first, and are the last to be cut."""
    for explained in (MECHANISMS.keys(), in_use):
        lines = list(_lines(in_use, explained, has_wiring))
        if len("\n".join(lines)) <= most_bytes:
            return "\n".join(lines)
    lines = list(_lines(in_use, (), has_wiring))
    while len("\n".join(lines)) > most_bytes:
        lines.pop()
    return "\n".join(lines)


def _lines(in_use: Collection[str], explained: Collection[str], has_wiring: bool) -> Iterator[str]:
    explains = bool(explained)
    usable = [name for name, spec in MECHANISMS.items() if spec.slot in _PLACES and (has_wiring or not spec.wired)]
    root = {name: field for name, field in ROOT.items() if name not in (*WIRING, "vocab_size")}
    yield _INTRODUCTION
    yield from (_mechanism(name, name in explained) for name in usable if name in in_use)
    yield f"- Top level: {_fields({**root, 'norm': NORM}, explains)}"
    yield f"- layer_loop: {_fields(LAYER_LOOP, explains)}, residual={'|'.join(RESIDUALS)}"
    yield f"- lm_head: {_fields(LM_HEAD, explains)}"
    yield from (_mechanism(name, name in explained) for name in usable if name not in in_use)


def _mechanism(name: str, explains: bool) -> str:
    spec = MECHANISMS[name]
    line = f"- {_PLACES[spec.slot]} {name}: {_fields(spec.fields, explains)}"
    summary = (spec.__doc__ or "").partition("\n")[0]
    return f"{line}. {summary}" if explains else line


def _fields(fields: Fields, explains: bool) -> str:
    return ", ".join(_field(name, field, explains) for name, field in fields.items())


def _field(name: str, field: Field, explains: bool) -> str:
    text = f"{name}*" if field.default is REQUIRED else name
    values = [value for value in field.domain if value is not None]
    if isinstance(field, Choice):
        text += f"={'|'.join(values)}"
    elif isinstance(field, Flag):
        text += "=true|false"
    elif values:
        text += f"~{json.dumps(values[len(values) // 2], separators=(',', ':'))}"
    if explains:
        text += f" ({field.doc})"
    return text
