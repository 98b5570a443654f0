"""From JSON to a Setting: the root, the operations and the head."""

from typing import Any

from nightloop.models.fields import SettingError, read_fields, read_list, read_object
from nightloop.models.loops import read_layer_loop, read_time_loop
from nightloop.models.normalise import joined
from nightloop.models.setting import LayerLoop, Loop, Setting
from nightloop.models.size import size
from nightloop.models.specs.frame import LM_HEAD, MAX_LAYERS, MAX_OPERATIONS, MAX_PARAMETERS, NORM, ROOT


def parse(document: object, *, vocab_size: int | None = None, context: int = 0) -> Setting:
    """Validate and expand a setting. A task passes its vocabulary, and how many inputs a window has."""
    written = read_object(document, "", [*ROOT, "norm", "forward", "$schema"])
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
    if (depth := sum(len(loop.execution) for loop in loops if isinstance(loop, LayerLoop))) > MAX_LAYERS:
        raise SettingError("forward", f"{depth} layers in all are too many", f"Keep to {MAX_LAYERS}.")

    if not head["transform"] and not any(_reads_act(loop) for loop in loops):
        root["act"] = ROOT["act"].default  # it has no effect, so it must not tell two settings apart
    setting = Setting(root, joined(loops), head)
    if (parameters := size(setting, 1).parameters) > MAX_PARAMETERS:
        raise SettingError("", f"{parameters:,} parameters are too many", f"Keep to {MAX_PARAMETERS:,}.")
    return setting


def _reads_act(loop: Loop) -> bool:
    injected = isinstance(loop, LayerLoop) and loop.injection and loop.injection.item.values["gate"] == "mlp"
    return bool(injected) or any("act" in item.spec.reads for item in loop.items)


def _read_root(written: dict[str, Any], vocab_size: int | None, context: int) -> dict[str, Any]:
    root = read_fields(written, ROOT, "", {})
    if vocab_size is not None:
        if "vocab_size" in written and root["vocab_size"] != vocab_size:
            rule = f"{root['vocab_size']} differs from the task's {vocab_size}"
            raise SettingError("vocab_size", rule, "Leave it out, to take the task's.")
        root["vocab_size"] = vocab_size
    if root["bigram_buckets"] == 1:
        raise SettingError("bigram_buckets", "one row serves only the first token", "Write 0, or 2 or more.")
    if root["positions"] == "learned" and root["max_len"] < context:
        if "max_len" in written:
            rule = f"{root['max_len']} positions cannot hold the task's {context} inputs"
            raise SettingError("max_len", rule, "Leave it out, to take the task's.")
        root["max_len"] = context
    return root
