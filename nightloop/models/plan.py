"""The constructor calls that make a setting's model, as data. Planning needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nightloop.models.fields import Values
from nightloop.models.setting import Item, LayerLoop, Loop, Setting
from nightloop.models.specs.frame import WEIGHT_SHARES


@dataclass(frozen=True, eq=False)
class Call:
    """A call of `file.name` under `models/modules`. One Call used in two places is one object."""

    target: str
    keywords: Mapping[str, Any] = field(default_factory=dict)
    """Plain values, Calls and lists of Calls."""


def plan(setting: Setting) -> Call:
    root, head = setting.root, setting.head
    table = {"vocab_size": root["vocab_size"], "d_model": root["d_model"]}
    embedding = Call(
        "model.Embedding",
        table
        | {
            "max_len": root["max_len"] if root["positions"] == "learned" else 0,
            "norm": _norm(root["embed_norm"], root),
        },
    )
    lm_head = Call(
        "model.Head",
        table
        | {
            "norm": _norm(head["norm"], root),
            "transform_act": root["act"] if head["transform"] else None,
            "bias": head["bias"],
            "tied_to": embedding if head["tie_embedding"] else None,
        },
    )
    loops = [_loop(loop, root) for loop in setting.loops]
    return Call("model.LanguageModel", {"embedding": embedding, "loops": loops, "head": lm_head})


def _norm(kind: str, root: Values) -> Call | None:
    if kind == "none":
        return None
    return Call("norms.LayerNorm" if "layer" in kind else "norms.RmsNorm", {"width": root["d_model"]})


def _sublayer(item: Item, root: Values) -> Call:
    branch = Call(item.spec.module, {name: root[name] for name in item.spec.reads} | dict(item.values))
    keywords = {"branch": branch, "norm": _norm(item.norm, root), "post_norm": item.norm.startswith("post")}
    return Call("loops.Sublayer", keywords)


def _loop(loop: Loop, root: Values) -> Call:
    if not isinstance(loop, LayerLoop):
        return Call("loops.TimeLoop", {"sublayers": [_sublayer(item, root) for item in loop.items]})
    sublayers: dict[tuple[str, int], Call] = {}
    for layer in range(1, loop.depth + 1):
        for slot, items in loop.slots.items():
            producer = loop.producer(WEIGHT_SHARES[slot], layer)
            sublayers[slot, layer] = sublayers.get((slot, producer)) or _sublayer(items[layer - 1], root)
    return Call("loops.LayerLoop", {"sublayers": list(sublayers.values())})
