"""From JSON to a Setting: the root, the operations and the head."""

import json
from pathlib import Path
from typing import Any

from nightloop.errors import InputError
from nightloop.models.fields import SettingError, read_fields, read_list, read_object
from nightloop.models.loops import joined, read_layer_loop, read_time_loop
from nightloop.models.setting import LayerLoop, Loop, Setting
from nightloop.models.specs.frame import LM_HEAD, MAX_LAYERS, MAX_OPERATIONS, NORM, ROOT

MAX_FILE_BYTES = 2**20


def parse(document: object, *, vocab_size: int | None = None, context: int = 0) -> Setting:
    """Validate and expand a setting. A task passes its vocabulary, and how many inputs a window has."""
    written = read_object(document, "", [*ROOT, "norm", "forward"])
    root = _read_root(written, vocab_size, context)
    norm = NORM.read(written.get("norm", NORM.default), "norm")
    if "forward" not in written:
        raise SettingError("forward", "missing", 'List the operations, ending with {"lm_head": {}}.')
    operations = read_list(written["forward"], "forward", MAX_OPERATIONS)

    loops: list[Loop] = []
    for index, operation in enumerate(operations):
        path = f"forward[{index}]"
        entries = read_object(operation, path, ["layer_loop", "time_loop", "lm_head"])
        if len(entries) != 1:
            raise SettingError(path, "an operation has exactly one key", "Give each its own object.")
        [(kind, body)] = entries.items()
        if (kind == "lm_head") != (index == len(operations) - 1):
            raise SettingError(path, "lm_head comes once, and last", 'End forward with {"lm_head": {}}.')
        path = f"{path}.{kind}"
        if kind == "lm_head":
            head = read_fields(read_object(body, path, LM_HEAD), LM_HEAD, path, root)
        elif kind == "layer_loop":
            loops.append(read_layer_loop(body, path, root, norm))
        else:
            loops.append(read_time_loop(body, path, root))
    if (depth := sum(loop.depth for loop in loops if isinstance(loop, LayerLoop))) > MAX_LAYERS:
        raise SettingError("forward", f"{depth} layers in all are too many", f"Keep to {MAX_LAYERS}.")

    if not head["transform"] and not any("act" in item.spec.reads for loop in loops for item in loop.items):
        root["act"] = ROOT["act"].default  # nothing reads it, so it must not tell two settings apart
    return Setting(root, joined(loops), head)


def _read_root(written: dict[str, Any], vocab_size: int | None, context: int) -> dict[str, Any]:
    root = read_fields(written, ROOT, "", {})
    if vocab_size is not None:
        if "vocab_size" in written and root["vocab_size"] != vocab_size:
            rule = f"{root['vocab_size']} differs from the task's {vocab_size}"
            raise SettingError("vocab_size", rule, "Leave it out, to take the task's.")
        root["vocab_size"] = vocab_size
    if root["positions"] != "learned":
        if root["max_len"] != ROOT["max_len"].default:
            raise SettingError("max_len", 'has no effect unless positions is "learned"', "Remove it.")
    elif root["max_len"] < context:
        if "max_len" in written:
            rule = f"{root['max_len']} positions cannot hold the task's {context} inputs"
            raise SettingError("max_len", rule, "Leave it out, to take the task's.")
        root["max_len"] = context
    return root


def load(path: Path, *, vocab_size: int | None = None, context: int = 0) -> Setting:
    """Parse a setting file. Errors name it."""
    document = read_json(path)
    try:
        return parse(document, vocab_size=vocab_size, context=context)
    except SettingError as error:
        raise InputError(f"{path}: {error}") from None


def read_json(path: Path) -> object:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise InputError(f"{path} is over {MAX_FILE_BYTES:,} bytes, which no setting needs.")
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
