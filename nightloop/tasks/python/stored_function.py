"""A function from a script or a notebook, as a search keeps it: pickled in the code store, with all that it captures.

That store is open only to its owner, and no snapshot, diff or report has the pickle, which may hold data or a key.
"""

import io
import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Self

import cloudpickle

from nightloop.errors import InputError, NightloopError, first_line
from nightloop.runs.code.names import is_within
from nightloop.runs.code.store import Store, digest_of
from nightloop.runs.code.tree import Tree
from nightloop.tasks.command.file_usage import FileUsage
from nightloop.tasks.command.shapes import shape_of
from nightloop.tasks.python.identity import Identity
from nightloop.tasks.python.named_files import changed_files, is_library, named_files, users_file_of

FORMAT = 1
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


@dataclass(frozen=True, kw_only=True)
class StoredFunction:
    """What `task.pickled` names. The field names are the keys of a stored file."""

    pickle: str
    """The digest of the pickle."""
    python: str
    """The version that pickled it. Another could not run its bytecode."""
    import_path: list[str]
    """The folders that the user's modules were imported from. Those in the project are given from its home."""
    parts: dict[str, str]
    """The hash of its code, and of each value that it captures."""
    files: dict[str, str]
    """The hash of each of the user's files that it names."""
    format: int = FORMAT

    @classmethod
    def read(cls, store: Store, digest: str) -> Self:
        stored = json.loads(store.get(digest))
        if stored["format"] > FORMAT:
            raise NightloopError(f"{store.folder} was written by a newer nightloop. Upgrade to open it.")
        return cls(**stored)

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self), sort_keys=True).encode()

    def changes_since(self, earlier: Self, tree: Tree, usage: FileUsage) -> list[str]:
        """Name what has changed since an earlier function was stored. A file that trials write is no change."""
        if self.python != earlier.python:
            return ["the version of Python"]
        names = dict.fromkeys([*earlier.parts, *self.parts])
        parts = [name for name in names if earlier.parts.get(name) != self.parts.get(name)]
        written = usage.outputs | usage.byproducts
        files = [name for name in changed_files(tree, earlier.files) if not is_within(shape_of(name), written)]
        return parts + files


def pickle_function(function: Callable[..., object], tree: Tree) -> tuple[StoredFunction, bytes]:
    """Return the record of a function, and its pickle. Raises InputError if it captures what cannot be pickled."""
    by_value = {"__main__"}
    module = sys.modules.get(getattr(innermost(function), "__module__", "__main__"))
    content = None
    if module and users_file_of(module) and module.__name__ != "__main__":
        # Its globals may have been set since it was imported. If one cannot be sent, a worker imports the module.
        cloudpickle.register_pickle_by_value(module)
        try:
            content = _pickled(function, tree)
            by_value.add(module.__name__)
        except InputError:
            pass
        finally:
            cloudpickle.unregister_pickle_by_value(module)
    content = content or _pickled(function, tree)

    identity = Identity(function, by_value)
    record = StoredFunction(
        pickle=digest_of(content),
        python=PYTHON,
        import_path=_import_path(tree),
        parts=identity.parts,
        files=named_files(tree, identity.modules, identity.texts),
    )
    return record, content


def innermost(function: Callable[..., object]) -> Callable[..., object]:
    """Return the function that a `partial` stands for."""
    return innermost(function.func) if isinstance(function, partial) else function


def _pickled(function: Callable[..., object], tree: Tree) -> bytes:
    file = io.BytesIO()
    try:
        _Pickler(file, tree.root).dump(function)
    except Exception as error:
        raise InputError(
            f"The function cannot be sent to a worker: {first_line(error)}. "
            "Make that object inside the function, or in a module that it imports."
        ) from error
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a function for `interpreter_main`, in the project at `root`."""

    def __init__(self, file: io.BytesIO, root: Path) -> None:
        super().__init__(file)
        self._root = str(root)

    def persistent_id(self, value: Any) -> tuple[str, bool] | None:
        """Store a full path into the project from its root, so that it will lead into the trial's view."""
        if type(value) is not str and not isinstance(value, Path):
            return None
        text = str(value)
        if text != self._root and not text.startswith(self._root + os.sep):
            return None
        return text.removeprefix(self._root), isinstance(value, Path)

    def reducer_override(self, value: Any) -> Any:
        """Also take what `functools.cache` makes of a script's function, which would otherwise go by its name."""
        by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
        if hasattr(type(value), "cache_info") and value.__module__ in by_value:
            return lru_cache(**value.cache_parameters()), (value.__wrapped__,)
        return super().reducer_override(value)


def _import_path(tree: Tree) -> list[str]:
    folders = [Path(entry).resolve() for entry in sys.path if not is_library(entry)]
    return [
        os.path.relpath(folder, tree.home) if tree.name_of(folder) else str(folder)
        for folder in folders
        if folder.is_dir()
    ]
