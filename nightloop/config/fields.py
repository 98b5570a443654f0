"""The types of value that loop.yaml holds, and the wording of pydantic's complaints about them."""

import reprlib
from contextlib import suppress
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from nightloop.config.yaml_file import Key
from nightloop.errors import suggest
from nightloop.units import parse_duration, parse_memory

T = TypeVar("T")


class BadKeyError(ValueError):
    """A validator's complaint about a key below the value that it was given."""

    def __init__(self, key: Key, message: str) -> None:
        super().__init__(message)
        self.key = key


class Section(BaseModel):
    """A frozen mapping of options. An unknown key is an error, and a key without a value counts as left out."""

    model_config = ConfigDict(defer_build=True, frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _require_known_keys(cls, written: Any) -> Any:
        if not isinstance(written, dict):
            keys = ", ".join(cls.model_fields)
            raise ValueError(f"{reprlib.repr(written)} is not a mapping. Write `key: value` lines, for {keys}")
        for key in written:
            if key not in cls.model_fields:
                raise BadKeyError((key,), f"unknown key. {suggest(key, cls.model_fields)}")
        return {key: value for key, value in written.items() if value is not None}

    def fill_in(self, **values: Any) -> Self:
        """Return a copy that has those values for the keys that the file left out. They still count as left out."""
        left_out = values.keys() - self.model_fields_set
        filled = self.model_copy(update={key: values[key] for key in left_out})
        filled.model_fields_set.difference_update(left_out)
        return filled


def as_list(value: object) -> list[Any]:
    """Let a single value stand for a list of one."""
    return value if isinstance(value, list) else [value]


def _as_number(value: object) -> object:
    """Read a number that was written as text, and refuse a boolean, which pydantic would take for 0 or 1."""
    if isinstance(value, bool):
        raise ValueError(f"{str(value).lower()} is not a number. Write one")
    if isinstance(value, str):
        for number_type in (int, float):
            with suppress(ValueError):
                return number_type(value)
    return value


def _in_lower_case(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def _auto_as_none(value: object) -> object:
    return None if str(value).lower() == "auto" else value


Word = Annotated[T, BeforeValidator(_in_lower_case)]
"""A keyword, in any letter case."""
OrAuto = Annotated[T | None, BeforeValidator(_auto_as_none)]
"""A value, or `auto`, which is read as None."""
Whole = Annotated[int, BeforeValidator(_as_number)]
Real = Annotated[float, BeforeValidator(_as_number)]
Count = Annotated[Whole, Field(ge=1, le=10**15)]
Duration = Annotated[float, BeforeValidator(parse_duration)]
"""In seconds."""
Memory = Annotated[int, BeforeValidator(parse_memory)]
"""In bytes."""
Name = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Name], BeforeValidator(as_list), Field(min_length=1)]


def sentence(complaint: Exception) -> str:
    """Return the complaint's text, ending in one full stop or a question mark."""
    return f"{str(complaint).removesuffix('.')}.".replace("?.", "?")


def explain(invalid: ValidationError) -> tuple[Key, str]:
    """Return the key of the first problem, and a message that gives its cause and what to do about it."""
    problem = invalid.errors()[0]
    key = problem["loc"]
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, BadKeyError):
        key = (*key, *cause.key)
    if cause is not None:
        return key, sentence(cause)
    if problem["type"] == "missing":
        return key, "missing. Add this key."
    return key, f"{reprlib.repr(problem['input'])} is not allowed. {_as_advice(problem['msg'])}."


def _as_advice(message: str) -> str:
    """Reword one of pydantic's messages, and cut off the tail that speaks of its own workings."""
    advice = message.replace("Input should", "It should")
    for tail in (", unable", " after validation"):
        advice = advice.partition(tail)[0]
    return advice
