"""Editing a JSON file in place, so that its comments, layout and line ends stay as their owner left them."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

Place = Sequence[str | int]
_STRING_OR_BLANK = re.compile(r'("(?:[^"\\]++|\\.)*+")|//[^\r\n]*|/\*.*?\*/|\A\ufeff', re.DOTALL)
_SEPARATORS = re.compile(r"[\s,:]*")
_DECODER = json.JSONDecoder()


class _Member(NamedTuple):
    start: int
    value: int
    end: int


def _bare(text: str) -> str:
    """With spaces in place of comments, so that every offset still holds."""
    return _STRING_OR_BLANK.sub(lambda match: match[1] or re.sub(r"[^\n]", " ", match[0]), text)


def loads(text: str) -> Any:
    def once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(dict(pairs)) < len(pairs):
            raise ValueError("a key appears twice in one object")
        return dict(pairs)

    return json.loads(_bare(text), object_pairs_hook=once)


def _container(bare: str, place: Place) -> tuple[int, dict[str | int, _Member]]:
    """Where it opens, and its members."""
    opening = len(bare) - len(bare.lstrip()) if not place else _container(bare, place[:-1])[1][place[-1]].value
    members: dict[str | int, _Member] = {}
    at = opening + 1
    while bare[(start := _after_separators(bare, at))] not in "]}":
        key, at = _DECODER.raw_decode(bare, start) if bare[opening] == "{" else (len(members), start)
        value = _after_separators(bare, at)
        at = _DECODER.raw_decode(bare, value)[1]
        members[key] = _Member(start, value, at)
    return opening, members


def _after_separators(bare: str, at: int) -> int:
    found = _SEPARATORS.match(bare, at)
    return found.end() if found else at


def added(text: str, place: Place, key: str | None, value: Any) -> str:
    """With a new last member in the object, or without `key` the list, at `place`."""
    opening, members = _container(_bare(text), place)
    newline, step = "\r\n" if "\r\n" in text else "\n", (re.findall(r'\n([ \t]+)"', text) or ["  "])[0]
    margin = newline + step * (len(place) + 1)
    spelled = json.dumps(value, indent=step, ensure_ascii=False).replace("\n", margin)
    member = margin + (f"{json.dumps(key)}: {spelled}" if key else spelled)
    if members:
        end = max(one.end for one in members.values())
        return f"{text[:end]},{member}{text[end:]}"
    closing = newline + step * len(place) if text[opening + 1] in "]}" else ""
    return f"{text[: opening + 1]}{member}{closing}{text[opening + 1 :]}"


def removed(text: str, place: Place) -> str:
    bare = _bare(text)
    members = _container(bare, place[:-1])[1]
    start, _, end = members[place[-1]]
    before, after = len(bare[:start].rstrip()) - 1, len(bare) - len(bare[end:].lstrip())
    if len(text[:start].rstrip()) - 1 == before:  # no comment needs the line's end
        start = before + 1
    if bare[before] == ",":
        return text[:before] + text[before + 1 : start] + text[end:]
    if bare[after] == ",":
        return text[:start] + text[end:after] + text[after + 1 :]
    return text[:start] + (text[end:] if text[end:after].strip() else text[after:])
