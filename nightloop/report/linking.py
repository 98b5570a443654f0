"""A setting's JSON beside its exported Python, with the lines of code that each field leads to."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nightloop.models.canonical import canonical
from nightloop.models.export import export, format_json
from nightloop.models.fields import path_text
from nightloop.models.setting import Setting

Place = tuple[str | int, ...]
ROOT = "the root"
KEYWORDS = {
    "tie_embedding": "tied_to",
    "transform": "transform_act",
    "positions": "max_len",
    "embed_std": "std",
    "embed_norm": "norm",
    "bigram_buckets": "buckets",
    "bigram_dim": "width",
    "iteration": "sublayers",
    "execution": "sublayers",
    "share": "sharing",
}
"""Where the code has another name for a field."""
EVERYWHERE = ("d_model", "act", "norm", "dropout", "vocab_size")
"""The root's fields that reach beyond the embedding."""


@dataclass(frozen=True)
class Piece:
    text: str
    field: str = ""
    lines: tuple[int, ...] = ()
    """From 1. Those in `build` come first."""


def linked(setting: Setting) -> tuple[list[Piece], list[str]]:
    """The JSON in pieces, of which each key is one; and the Python's lines."""
    document, code = canonical(setting), _Code(export(setting))
    between, *rest = re.split(r'("[\w-]+")(?=:)', format_json(document, width=52))
    pieces = [Piece(between)]
    for place, key, after in zip(_places(document, ()), rest[::2], rest[1::2], strict=True):
        pieces += [Piece(key, path_text(place), code.lines_of(place)), Piece(after)]
    return pieces, code.lines


def _places(value: Any, place: Place) -> Iterator[Place]:
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        if isinstance(key, str):
            yield (*place, key)
        yield from _places(inner, (*place, key))


class _Code:
    def __init__(self, source: str) -> None:
        self.lines, body = source.splitlines(), ast.parse(source).body
        self._classes = {node.name: node for node in body if isinstance(node, ast.ClassDef)}
        [build] = (node for node in body if isinstance(node, ast.FunctionDef) and node.name == "build")
        self._statements: list[tuple[str, ast.stmt]] = []
        for node in build.body:  # the exporter names a statement's place on its first line, or on the one above
            remarks = (self.lines[node.lineno - 1].partition("  # ")[2], self.lines[node.lineno - 2].strip()[2:])
            if path := next((one for one in remarks if one == ROOT or one.startswith("forward[")), None):
                self._statements.append((path, node))

    def lines_of(self, place: Place) -> tuple[int, ...]:
        key, path = str(place[-1]), path_text(place)
        if within := [node for own, node in self._statements if re.match(re.escape(path) + r"($|[.\[])", own)]:
            return _spanned(within)
        owners = self._owners(place)
        searched = [node for _, node in self._statements] if len(place) == 1 and key in EVERYWHERE else owners
        searched = [node for _, node in self._statements] if "share" in place else searched
        name = KEYWORDS["share"] if "share" in place else KEYWORDS.get(key, key)
        calls = [node for statement in searched for node in ast.walk(statement) if isinstance(node, ast.Call)]
        if given := [(call, word) for call in calls for word in call.keywords if word.arg == name]:
            uses = (node for call, _ in given for own in self._lineage(call) for node in ast.walk(own))
            mentions = (node for node in uses if name in (getattr(node, part, None) for part in ("id", "attr")))
            return _spanned([*(word for _, word in given), *mentions])
        branches = [word.value for call in calls for word in call.keywords if word.arg == "branch" and key == "type"]
        return _spanned([*owners, *(own for call in branches for own in self._lineage(call))])

    def _owners(self, place: Place) -> list[ast.stmt]:
        paths = [path_text(place[:length]) for length in range(len(place) - 1, 0, -1)] + [ROOT]
        return next(found for path in paths if (found := [node for own, node in self._statements if own == path]))

    def _lineage(self, node: ast.expr) -> list[ast.ClassDef]:
        """The class that is called or named, and those that it inherits from."""
        own = self._classes.get(ast.unparse(node.func if isinstance(node, ast.Call) else node))
        return [own, *(above for base in own.bases for above in self._lineage(base))] if own else []


def _spanned(nodes: list[Any]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(line for node in nodes for line in range(node.lineno, node.end_lineno + 1)))
