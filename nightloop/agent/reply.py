"""Reads the idea in a model's reply. The prompt asks for one shape, and models send many."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from nightloop.agent.edits import Edit, edits_in_diff, edits_in_json, take_replacements
from nightloop.agent.markdown import Block, read_json, split_blocks
from nightloop.errors import InputError
from nightloop.models.specs.frame import ROOT
from nightloop.text import one_line

LONGEST_REPLY = 2**19
LONGEST_HYPOTHESIS = 300
_HYPOTHESIS_KEYS = ("hypothesis", "note", "idea", "rationale", "reasoning", "reason", "explanation", "description")
_PARAMS_KEYS = ("params", "parameters", "hyperparameters", "recipe")
_SETTING_KEYS = ("setting", "settings", "architecture", "model", "config")
_EDIT_KEYS = ("edits", "edit", "files", "changes")
_IGNORED_KEYS = ("name", "title", "$schema")
_HYPOTHESIS = re.compile(r"hypothesis[\s*_:]*+(.+?)(?:\n\s*\n|\Z)", re.IGNORECASE | re.DOTALL)
_OBJECT = re.compile(r"""\{\s*+["']""")


@dataclass(kw_only=True)
class Idea:
    """What a reply proposes. Nothing in it has been checked."""

    hypothesis: str = ""
    params: dict[str, Any] = field(default_factory=dict)
    setting: dict[str, Any] = field(default_factory=dict)
    """A whole setting, or some of the top-level keys of one."""
    edits: list[Edit] = field(default_factory=list)
    code: list[Block] = field(default_factory=list)
    """The blocks that are neither JSON nor edits. Each may be a whole file, or only an illustration."""


def read_idea(reply: str, parameters: Collection[str], takes_settings: bool) -> Idea:
    """Read a reply that has no reasoning in it. Of two values for one thing the later counts, as a quotation is first.

    `parameters` are the names of the search's parameters.
    """
    if len(reply) > LONGEST_REPLY:
        raise InputError(f"The reply has over {LONGEST_REPLY:,} characters. Send a smaller change.")
    rest, replacements = take_replacements(reply.replace("\r\n", "\n"))
    prose, blocks = split_blocks(rest)
    idea = Idea(edits=replacements)
    objects = []
    for block in blocks:
        if block.language in ("diff", "patch") and block.text.strip():
            idea.edits += edits_in_diff(block.text)
        elif _is_json(block):
            objects.append(block.text)
        elif block.text.strip():
            idea.code.append(block)

    unfenced = _OBJECT.search(prose)
    if unfenced and not (objects or idea.edits):
        objects.append(prose[unfenced.start() :])
        prose = prose[: unfenced.start()]
    for written in _read_objects(objects):
        _take_in(idea, written, parameters, takes_settings)
    idea.hypothesis = _one_line(idea.hypothesis or _hypothesis_in(prose))
    return idea


def _is_json(block: Block) -> bool:
    return block.language.startswith("json") or bool(_OBJECT.match(block.text.lstrip()))


def _read_objects(texts: list[str]) -> Iterator[dict[str, Any]]:
    """Yield the JSON objects. Only the last must be well-formed, since an earlier one may be a sketch."""
    for number, text in enumerate(texts, 1):
        try:
            value = read_json(text)
            if isinstance(value, list) and len(value) == 1:
                [value] = value
            if not isinstance(value, dict):
                raise InputError("The JSON must be one object, for one idea.")
            yield value
        except InputError:
            if number == len(texts):
                raise


def _take_in(idea: Idea, written: dict[str, Any], parameters: Collection[str], takes_settings: bool) -> None:
    """Sort the keys of one JSON object into the idea. It may wrap its parts, or be a bare setting or parameters."""
    params: dict[str, Any] = {}
    setting: dict[str, Any] = {}
    for key, value in _flattened(written, parameters).items():
        role = key.lower()
        if takes_settings and role in ROOT:  # the recipe has a `positions` and a `dropout` too
            setting[role] = value
        elif key in parameters:
            params[key] = value
        elif role in _HYPOTHESIS_KEYS:
            if role == "hypothesis" or not idea.hypothesis:
                idea.hypothesis = str(value or "")
        elif role in _PARAMS_KEYS:
            params |= _flattened(_object(key, value), parameters)
        elif role in _SETTING_KEYS and takes_settings:
            setting |= _object(key, value)
        elif role in _SETTING_KEYS:
            params |= _flattened(_object(key, value), parameters)
        elif role in _EDIT_KEYS:
            idea.edits += edits_in_json(value)
        elif role in _IGNORED_KEYS:
            continue
        elif takes_settings:
            setting[role] = value
        else:
            params[key] = value
    idea.params |= params
    idea.setting = setting or idea.setting


def _object(key: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise InputError(f'"{key}" must be a JSON object.')
    return value or {}


def _flattened(written: dict[str, Any], parameters: Collection[str]) -> dict[str, Any]:
    """Return the object with `{"train": {"lr": 1}}` as `{"train.lr": 1}`, where parameters have such names."""
    flat: dict[str, Any] = {}
    for key, value in written.items():
        is_prefix = key not in parameters and any(name.startswith(f"{key}.") for name in parameters)
        if is_prefix and isinstance(value, dict):
            flat |= _flattened({f"{key}.{inner}": entry for inner, entry in value.items()}, parameters)
        else:
            flat[key] = value
    return flat


def _hypothesis_in(prose: str) -> str:
    """Return the paragraph that is headed as the hypothesis, or else all the prose."""
    headed = _HYPOTHESIS.search(prose)
    is_heading = headed and not prose[: headed.start()].rpartition("\n")[2].strip("#*_ ")
    return headed[1] if headed and is_heading else prose


def _one_line(text: str) -> str:
    return one_line(text.encode(errors="replace").decode(), LONGEST_HYPOTHESIS)
