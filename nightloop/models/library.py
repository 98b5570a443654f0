"""The source of `modules`, definition by definition: what an export copies, and how much of a file is still ours."""

import ast
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

Named = ast.ClassDef | ast.FunctionDef | ast.Assign


@dataclass(frozen=True)
class Definition:
    source: str
    mentions: tuple[str, ...]
    kernels: str | None
    """The file that has its tuned twin."""


@cache
def _library() -> tuple[dict[str, Definition], dict[str, tuple[str, str]]]:
    """Every top-level name under `modules`; and every outside name that they import, with its module and spelling."""
    definitions: dict[str, Definition] = {}
    imports: dict[str, tuple[str, str]] = {}
    for path in sorted(Path(__file__).with_name("modules").glob("*.py")):
        lines = path.read_text("utf-8").splitlines()
        for node in ast.parse("\n".join(lines)).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                module = getattr(node, "module", "")
                if not module.startswith("nightloop"):
                    imports |= {alias.asname or alias.name: (module, ast.unparse(alias)) for alias in node.names}
            elif isinstance(node, Named):
                name, decorators = _name_of(node), getattr(node, "decorator_list", [])
                tuned = {one: re.fullmatch(r"tuned\('(\w+)'\)", ast.unparse(one)) for one in decorators}
                first = min(part.lineno for part in [node, *(one for one in decorators if not tuned[one])])
                mentions = dict.fromkeys(part.id for part in ast.walk(node) if isinstance(part, ast.Name))
                assert name not in definitions, f"two modules define {name}, and an export has one namespace"
                source, kernels = (
                    "\n".join(lines[first - 1 : node.end_lineno]),
                    next(filter(None, tuned.values()), None),
                )
                definitions[name] = Definition(source, tuple(mentions), kernels and kernels[1])
    return definitions, imports


def definitions_for(names: Iterable[str]) -> list[Definition]:
    """The named definitions and all that they mention, each after those that it needs."""
    library, seen, ordered = _library()[0], set[str](), list[Definition]()

    def include(name: str) -> None:
        if name in library and name not in seen:
            seen.add(name)
            for mention in library[name].mentions:
                include(mention)
            ordered.append(library[name])

    for name in sorted(names):
        include(name)
    return ordered


def imports_for(definitions: list[Definition]) -> str:
    known = _library()[1]
    used = sorted({known[name] for definition in definitions for name in definition.mentions if name in known})
    lines = [f"import {name}" for module, name in used if not module]
    for module in dict.fromkeys(module for module, _ in used if module):
        lines.append(f"from {module} import {', '.join(name for source, name in used if source == module)}")
    standard, torch = ([line for line in lines if ("torch" in line) == wanted] for wanted in (False, True))
    return "\n".join([*standard, "", *torch])


def unedited_operators(source: bytes) -> dict[str, str]:
    """The tuned functions that a file has just as we do, with all that they use; each with its kernels' file."""
    tree, library = ast.parse(source), _library()[0]
    theirs = {_name_of(node): ast.dump(node) for node in tree.body if isinstance(node, Named)}
    bindings = Counter(
        node.name if isinstance(node, ast.ClassDef | ast.FunctionDef) else node.id
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef | ast.FunctionDef)
        or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    )

    def is_unedited(definition: Definition) -> bool:
        [node] = ast.parse(definition.source).body
        assert isinstance(node, Named)
        return theirs.get(_name_of(node)) == ast.dump(node) and bindings[_name_of(node)] == 1

    tuned = {name: own.kernels for name, own in library.items() if own.kernels and name in theirs}
    return {name: file for name, file in tuned.items() if all(map(is_unedited, definitions_for([name])))}


def _name_of(node: Named) -> str:
    return ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else node.name
