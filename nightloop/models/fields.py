"""Field definitions. Validation, defaults, the canonical form and the walk's edits all derive from them."""

import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from nightloop.errors import InputError, suggest

Values = Mapping[str, Any]
REQUIRED: Any = object()
"""The default of a field that has none."""
MAX_WIDTH = 2**16
LONGEST_KEY_SHOWN = 100


class SettingError(InputError):
    """A fault in a setting: its place, the rule that it breaks, and how to mend it."""

    def __init__(self, path: str, rule: str, mend: str) -> None:
        super().__init__(f"{path or 'the setting'}: {rule}. {mend}")


def path_text(steps: Iterable[str | int]) -> str:
    """Write keys and list indices as a path, such as `forward[0].lm_head`."""
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).lstrip(".")


def at(path: str, key: str) -> str:
    """Extend a path by a key. The root's path is empty."""
    return f"{path}.{key}" if path else key


@dataclass(frozen=True)
class NoDefault:
    """The error that a derived default returns when another field, `key`, leaves it without a value."""

    key: str
    rule: str
    mend: str


class Condition(NamedTuple):
    """A condition on other fields, in words and as a test."""

    words: str
    holds: Callable[[Values], bool]


@dataclass(frozen=True)
class Field(ABC):
    """The definition of one key of a setting. A subclass says which values it takes."""

    doc: str
    _: KW_ONLY
    default: Any = REQUIRED
    """A value, or a function of the root's values and of the fields declared before this one."""
    domain: tuple[Any, ...] = ()
    """The values that the walk tries. None stands for leaving the field out."""
    only_if: Condition | None = None
    """When the field has any effect. At other times it must keep its default."""

    @abstractmethod
    def schema(self) -> dict[str, Any]:
        """Describe the values that it takes, as JSON Schema."""

    @abstractmethod
    def read(self, value: object, path: str) -> Any:
        """Return a written value in its one normal spelling, or raise SettingError."""

    def default_in(self, scope: Values) -> Any:
        """Return the default, given the values that it may be derived from."""
        if callable(self.default):
            return self.default(scope)
        return self.default


@dataclass(frozen=True, kw_only=True)
class Integer(Field):
    """A whole number from `low` to `high`."""

    low: int = 1
    high: int = MAX_WIDTH

    def schema(self) -> dict[str, Any]:
        return {"type": "integer", "minimum": self.low, "maximum": self.high}

    def read(self, value: object, path: str) -> int:
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not self.low <= value <= self.high:
            mend = f"Write a whole number from {self.low} to {self.high}, unquoted."
            raise SettingError(path, f"{reprlib.repr(value)} is not allowed", mend)
        return value


@dataclass(frozen=True, kw_only=True)
class Numbers(Field):
    """A list of numbers, each from `low` to `high`."""

    low: float
    high: float
    count: tuple[int, int]
    """The fewest and the most entries."""
    as_set: bool = False
    """Whether order and repeats mean nothing."""

    def schema(self) -> dict[str, Any]:
        fewest, most = self.count
        return {"type": "array", "items": self._entry.schema(), "minItems": fewest, "maxItems": most}

    def read(self, value: object, path: str) -> list[Any]:
        fewest, most = self.count
        if not isinstance(value, list) or not fewest <= len(value) <= most:
            count = str(most) if fewest == most else f"{fewest} to {most}"
            raise SettingError(path, f"{reprlib.repr(value)} is not allowed", f"List {count} numbers: {self.doc}.")
        entries = [self._entry.read(entry, f"{path}[{index}]") for index, entry in enumerate(value)]
        if self.as_set:
            return sorted(set(entries))
        return entries

    @property
    def _entry(self) -> Field:
        return Number(self.doc, low=self.low, high=self.high)


class Integers(Numbers):
    """A list of whole numbers."""

    @property
    def _entry(self) -> Field:
        return Integer(self.doc, low=int(self.low), high=int(self.high))


@dataclass(frozen=True, kw_only=True)
class Number(Field):
    """A number from `low` to `high`."""

    low: float
    high: float

    def schema(self) -> dict[str, Any]:
        return {"type": "number", "minimum": self.low, "maximum": self.high}

    def read(self, value: object, path: str) -> float:
        if isinstance(value, bool) or not isinstance(value, int | float) or not self.low <= value <= self.high:
            mend = f"Write a number from {self.low:g} to {self.high:g}, unquoted."
            raise SettingError(path, f"{reprlib.repr(value)} is not allowed", mend)
        return float(value)


@dataclass(frozen=True, kw_only=True)
class Flag(Field):
    """True or false."""

    default: Any = False
    domain: tuple[Any, ...] = (False, True)

    def schema(self) -> dict[str, Any]:
        return {"type": "boolean"}

    def read(self, value: object, path: str) -> bool:
        if not isinstance(value, bool):
            raise SettingError(path, f"{reprlib.repr(value)} is not allowed", "Write true or false, unquoted.")
        return value


@dataclass(frozen=True, kw_only=True)
class Choice(Field):
    """One of the names in `domain`, or in `untried`."""

    untried: tuple[str, ...] = ()
    """The names that the walk tries only if it is told to."""

    def schema(self) -> dict[str, Any]:
        return {"enum": [*self.domain, *self.untried]}

    def read(self, value: object, path: str) -> str:
        names = (*self.domain, *self.untried)
        if not isinstance(value, str) or value.lower() not in names:
            raise SettingError(path, f"{reprlib.repr(value)} is unknown", suggest(value, names))
        return value.lower()


Fields = Mapping[str, Field]


def read_object(value: object, path: str, keys: Iterable[str] | None = None) -> dict[str, Any]:
    """Read a JSON object, with its keys in lower case. If `keys` is given, no other key may appear."""
    if not isinstance(value, dict):
        raise SettingError(path, f"{reprlib.repr(value)} is not an object", 'Write {"key": value, ...}.')
    written = {key.lower(): entry for key, entry in value.items()}
    if len(written) < len(value):
        raise SettingError(path, "two keys differ only in letter case", "Remove one of them.")
    if keys is not None:
        known = list(keys)
        for key in written:
            if key not in known:
                raise SettingError(at(path, key[:LONGEST_KEY_SHOWN]), "unknown key", suggest(key, known))
    return written


def read_list(value: object, path: str, most: int) -> list[Any]:
    """Read a JSON list of 1 to `most` entries."""
    if not isinstance(value, list) or not 1 <= len(value) <= most:
        raise SettingError(path, f"{reprlib.repr(value)} is not allowed", f"Write a list of 1 to {most} entries.")
    return value


def read_fields(written: Values, fields: Fields, path: str, scope: Values) -> dict[str, Any]:
    """Return a value for every field: the written one, or else its default. `scope` has the root's values."""
    values: dict[str, Any] = {}
    for name, field in fields.items():
        if name in written:
            values[name] = field.read(written[name], at(path, name))
        elif field.default is REQUIRED:
            raise SettingError(at(path, name), "missing, and never inherited", f"Add it: {field.doc}.")
        else:
            default = field.default_in({**scope, **values})
            if isinstance(default, NoDefault):
                raise SettingError(at(path, default.key), default.rule, default.mend)
            values[name] = default
        if field.only_if and values[name] != field.default and not field.only_if.holds({**scope, **values}):
            raise SettingError(at(path, name), f"has no effect unless {field.only_if.words}", "Remove it.")
    return values


def without_defaults(values: Values, fields: Fields, scope: Values) -> dict[str, Any]:
    """Keep only the values that have to be written. This is the inverse of `read_fields`."""
    known = {**scope, **values}
    return {name: values[name] for name, field in fields.items() if values[name] != field.default_in(known)}
