"""Telling whether a function from a script or a notebook is the one that a search began with.

Its pickle cannot tell: that differs with the cell's number, with the order of a set and with addresses in memory. So
this hashes what the function would do: its bytecode, and all that it captures, down to the data.
"""

import dis
import hashlib
import pickle
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

CODE = "its code"
LONGEST_PATH = 300
MOST_TEXTS = 100_000
_BOOKKEEPING = {"__dict__", "__doc__", "__firstlineno__", "__module__", "__slotnames__", "__weakref__", "_abc_impl"}
"""The attributes of a class that do not change what it does."""
_DERIVED = {"__pydantic_core_schema__", "__pydantic_serializer__", "__pydantic_validator__", "__signature__"}
"""Those that follow from its others, and hold its address."""


class Identity:
    """The hashes of a function's parts. `by_value` names the modules whose functions and classes are pickled whole."""

    def __init__(self, function: object, by_value: set[str]) -> None:
        self.texts: set[str] = set()
        """The short texts in it, any of which may name a file that it reads."""
        self.modules: set[str] = set()
        """The modules that it refers to."""
        self._by_value = by_value
        self._digests: dict[int, tuple[object, str]] = {}
        """By the id of a function or a class, which is kept so that no other gets that id."""
        self.parts = {name: self.digest(part, within=(function,)) for name, part in self._parts_of(function).items()}
        """The hash of its code, and of each value that it captures, by name."""

    def digest(self, value: object, within: tuple[object, ...]) -> str:
        """Hash a value. `within` has the functions and classes that led to it, which it may lead back to."""
        hasher = _Hasher()
        _CanonicalPickler(hasher, self, within).dump(value)
        return hasher.hash.hexdigest()

    def stand_in_for(self, definition: FunctionType | type, within: tuple[object, ...]) -> list[str]:
        """Return the name of a function or a class that a worker imports, and the hash of one that it is sent."""
        if not self._is_by_value(definition):
            self.modules.add(definition.__module__)
            return [definition.__module__, definition.__qualname__]
        if any(definition is outer for outer in within):
            return [definition.__name__]
        if id(definition) not in self._digests:
            digest = self.digest(_contents_of(definition), (*within, definition))
            self._digests[id(definition)] = (definition, digest)
        return [self._digests[id(definition)][1]]

    def _is_by_value(self, definition: FunctionType | type) -> bool:
        module = sys.modules.get(definition.__module__)
        is_local = "<" in definition.__qualname__  # a lambda, or something that a function defines
        return module is None or is_local or definition.__module__ in self._by_value

    def _parts_of(self, function: object) -> dict[str, object]:
        if isinstance(function, partial):
            return self._parts_of(function.func) | {"its arguments": (function.args, function.keywords)}
        if isinstance(function, FunctionType) and self._is_by_value(function):
            return _function_parts(function)
        return {CODE: [function]}


def _function_parts(function: FunctionType) -> dict[str, object]:
    """Return a function's code, and the defaults, globals and enclosing variables that it uses."""
    code = function.__code__
    parts: dict[str, object] = {CODE: code, "its defaults": (function.__defaults__, function.__kwdefaults__)}
    for name in sorted(set(_globals_named_in(code)) & function.__globals__.keys()):
        parts[name] = function.__globals__[name]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has not been assigned yet
            parts[name] = cell.cell_contents
    return parts


def _globals_named_in(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _globals_named_in(instruction.argval)


class _Hasher:
    """A file that only hashes what is written to it."""

    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        self.write = self.hash.update


class _CanonicalPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Writes the same bytes for equal values in any process. They cannot be unpickled."""

    def __init__(self, file: _Hasher, identity: Identity, within: tuple[object, ...]) -> None:
        super().__init__(file, protocol=pickle.HIGHEST_PROTOCOL)
        self._identity = identity
        self._within = within

    def persistent_id(self, value: Any) -> object:
        """Return what stands for a value whose own pickle is not always the same, and otherwise None."""
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, set | frozenset):
            return sorted(self._identity.digest(member, self._within).encode() for member in value)
        if isinstance(value, CodeType):
            return self._code(value)
        if isinstance(value, ModuleType):
            self._identity.modules.add(value.__name__)
            return [value.__name__]
        if isinstance(value, FunctionType | type):
            return self._identity.stand_in_for(value, self._within)
        if hasattr(type(value), "cache_info"):  # what `functools.cache` makes
            return [value.__wrapped__]
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor) and value.layout is torch.strided:
            as_bytes = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
            return (str(value.dtype), tuple(value.shape), as_bytes)
        return None

    def _text(self, text: str) -> object:
        """Pickle refers back to a text that it has met, but only if that was the very same object."""
        texts = self._identity.texts
        if "." in text and len(text) <= LONGEST_PATH and len(texts) < MOST_TEXTS:
            texts.add(text)
        return bytearray(text.encode(errors="surrogatepass"))

    def _code(self, code: CodeType) -> object:
        """Return what some code does, without its place in a file or its docstring."""
        steps = [(instruction.opname, instruction.argval) for instruction in dis.get_instructions(code)]
        self._identity.modules.update(name for step, name in steps if step in ("IMPORT_NAME", "IMPORT_FROM"))
        arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        return (arguments, code.co_exceptiontable, steps)


def _contents_of(definition: FunctionType | type) -> object:
    if isinstance(definition, FunctionType):
        return _function_parts(definition)
    attributes = {name: value for name, value in vars(definition).items() if name not in _BOOKKEEPING | _DERIVED}
    return (definition.__bases__, attributes)
