"""The user's files that a function from a script or a notebook depends on, as far as reading it can tell."""

import ast
import sys
import sysconfig
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from nightloop.runs.code.store import digest_of, normalised_source
from nightloop.runs.code.tree import Tree

_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}


def users_file_of(module: ModuleType | None) -> Path | None:
    """Return the source file of a module, unless it is an installed library's."""
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    if not (isinstance(file, str) and file.endswith(".py")) or is_library(file):
        return None
    return Path(file).resolve()


def is_library(path: str) -> bool:
    is_standard = path.startswith(sysconfig.get_path("stdlib"))
    return is_standard or not _LIBRARY_FOLDERS.isdisjoint(Path(path).parts)


def named_files(tree: Tree, modules: Collection[str], texts: Collection[str]) -> dict[str, str]:
    """Return the hash of each file that those modules or texts name, of each that these name, and so on.

    A file goes by its name in the tree, or else by its full path. The script itself is left out, since the function
    has taken from it all that it needs.
    """
    unnamed = tree.code()
    for path in filter(None, map(users_file_of, list(sys.modules.values()))):
        if tree.name_of(path) is None:
            unnamed[path.as_posix()] = path
    script = users_file_of(sys.modules.get("__main__"))
    unnamed = {name: path for name, path in unnamed.items() if path != script}

    queue = _take_named(unnamed, modules, texts)
    digests = {}
    for name in queue:  # it grows as we go
        path = tree.root / name
        digests[name] = digest_of_file(path)
        if path.suffix == ".py":
            queue += _take_named(unnamed, *_names_in(path))
    return digests


def digest_of_file(path: Path) -> str:
    """Return a hash that ignores the comments and the layout of Python. It is empty if there is no such file."""
    try:
        content = path.read_bytes()
    except OSError:
        return ""
    if path.suffix == ".py":
        with suppress(SyntaxError):
            content = normalised_source(content)
    return digest_of(content)


def _take_named(files: dict[str, Path], modules: Collection[str], texts: Collection[str]) -> list[str]:
    """Remove from `files` those that are one of the modules, or whose name ends one of the texts, and return them."""
    stems = {part for module in modules for part in module.split(".")}
    file_names = {text.replace("\\", "/").rpartition("/")[2] for text in texts}
    named = [name for name, path in files.items() if path.name in file_names or _module_name(path) in stems]
    for name in named:
        del files[name]
    return named


def _module_name(path: Path) -> str | None:
    if path.suffix != ".py":
        return None
    return path.parent.name if path.stem == "__init__" else path.stem


def _names_in(source: Path) -> tuple[set[str], set[str]]:
    """Return the modules that a Python file imports, and its texts."""
    modules: set[str] = set()
    texts: set[str] = set()
    for node in _nodes_of(source):
        if isinstance(node, ast.alias):
            modules.add(node.name)
        elif isinstance(node, ast.ImportFrom) and node.module:
            modules.add(node.module)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            texts.add(node.value)
    return modules, texts


def _nodes_of(source: Path) -> Iterator[ast.AST]:
    with suppress(OSError, SyntaxError, ValueError):
        yield from ast.walk(ast.parse(source.read_bytes()))


def changed_files(tree: Tree, digests: Mapping[str, str]) -> list[str]:
    """Return the names of those files that no longer have their hash."""
    return [name for name, digest in digests.items() if digest_of_file(tree.root / name) != digest]
