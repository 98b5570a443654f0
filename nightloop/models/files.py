"""Reading settings from disk."""

import json
from pathlib import Path
from typing import Any

from nightloop.errors import InputError
from nightloop.models.export import embedded_setting
from nightloop.models.fields import SettingError
from nightloop.models.parse import parse
from nightloop.models.setting import Setting

MAX_FILE_BYTES = 2**20


def load(path: Path, *, vocab_size: int | None = None, context: int = 0) -> Setting:
    """Parse a setting file. Errors name it."""
    document = read_document(path)
    try:
        return parse(document, vocab_size=vocab_size, context=context)
    except SettingError as error:
        raise InputError(f"{path}: {error}") from None


def read_document(path: Path) -> object:
    """The JSON of a setting file, or of a model file as `setting export` wrote it."""
    try:
        with path.open("rb") as file:
            content: bytes | str = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise InputError(f"{path} is over {MAX_FILE_BYTES:,} bytes, which no setting needs.")
        if path.suffix.lower() == ".py":
            content = embedded_setting(path.read_text("utf-8-sig"))
        return json.loads(content, object_pairs_hook=_without_repeats)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except json.JSONDecodeError as error:
        mend = "JSON needs double quotes, and allows no comments or trailing commas."
        raise InputError(f"{path}:{error.lineno}:{error.colno}: {error.msg}. {mend}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise InputError(f"{path} is nested far deeper than any setting.") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries:
            raise ValueError(f"the key {key[:100]!r} appears twice in one object. Remove one.")
        entries[key] = value
    return entries
