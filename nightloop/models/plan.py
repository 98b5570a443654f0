"""The constructor calls that make a setting's model, as data. The compiler makes them; the exporter prints them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from nightloop.models.fields import Values
from nightloop.models.layout import Position, matrices, positions
from nightloop.models.setting import Item, Loop, Operation, Setting, TimeLoop


@dataclass(frozen=True, eq=False)
class Call:
    """A call of `file.name` under `models/modules`. One Call used in two places is one object."""

    target: str
    keywords: Mapping[str, Any] = field(default_factory=dict)
    """Plain values, Calls and lists of either."""
    name: str = ""
    """A variable to hold the result in an export."""
    path: str = ""
    """Where in the JSON it comes from."""
    function: str = ""
    """If set, an export wraps the call in a function named after this, which serves every equal call."""


GRAPH = Call("graph.Wiring", name="graph", path="the root")
"""The compiler gives it the task's file. In an export it finds its own."""


def plan(setting: Setting) -> Call:
    root, head = setting.root, setting.head
    table = {"vocab_size": root["vocab_size"], "d_model": root["d_model"]}
    bigram = {"d_model": root["d_model"], "buckets": root["bigram_buckets"], "width": root["bigram_dim"]}
    parts = {
        "max_len": root["max_len"] if root["positions"] == "learned" else 0,
        "bigram": Call("hashing.BigramHash", bigram) if root["bigram_buckets"] else None,
        "norm": _norm(root["embed_norm"], root),
        "smear": Call("smear.SmearGate", {"d_model": root["d_model"]}) if root["smear"] else None,
    } | {keyword: root[name] for keyword, name in (("std", "embed_std"), ("dropout", "dropout")) if root[name]}
    embedding = Call("model.Embedding", table | parts, "embedding", "the root")
    table["d_model"] = setting.head_width
    parts = {
        "norm": _norm(head["norm"], table),
        "transform_act": root["act"] if head["transform"] else None,
        "bias": head["bias"],
        "tied_to": embedding if head["tie_embedding"] else None,
    }
    lm_head = Call("model.Head", table | parts, "head", f"forward[{len(setting.loops)}].lm_head")
    names: Counter[str] = Counter()
    loops = [_loop(loop, index, root, names) for index, loop in enumerate(setting.loops)]
    return Call("model.LanguageModel", {"embedding": embedding, "loops": loops, "head": lm_head})


def _norm(kind: str, root: Values) -> Call | None:
    if kind == "none":
        return None
    return Call("norms.LayerNorm" if "layer" in kind else "norms.RmsNorm", {"width": root["d_model"]})


def _loop(loop: Loop, index: int, root: Values, names: Counter[str]) -> Call:
    calls: dict[Position, Call] = {}
    for position in positions(loop, root):
        if position.item.spec.slot == "attachment":
            continue
        if twin := _twin(position, root):
            calls[position] = calls[twin]
        else:
            stem = position.item.spec.slot.lower()
            names[stem] += 1
            call = _tied(_sublayer(position, root), position, calls, root)
            calls[position] = replace(call, name=f"{stem}{names[stem]}")
    keywords: dict[str, Any] = {"sublayers": list(calls.values())}
    if isinstance(loop, Operation):
        keywords |= {} if loop.item.spec.adds_to_stream else {"residual": False}
        return Call("loops.Chain", keywords, f"loop{index}", loop.item.path)
    if isinstance(loop, TimeLoop):
        return Call("loops.Chain", keywords | {"residual": False}, f"loop{index}", f"forward[{index}].time_loop")
    spec = loop.residual_spec
    keywords |= {name: root[name] for name in spec.reads} | {name: loop.residual[name] for name in spec.fields}
    if loop.residual["type"] == "parallel":
        keywords["beside_previous"] = [position.item.spec.slot == "M" for position in calls]
    call = Call(spec.module, keywords, f"loop{index}", f"forward[{index}].layer_loop")
    if brain := loop.extras.get("brain"):
        return Call(brain.spec.module, {"loop": call} | _keywords(brain, root), f"brain{index}", brain.path)
    return call


def _keywords(item: Item, root: Values) -> dict[str, Any]:
    return {name: GRAPH if name == "graph" else root[name] for name in item.spec.reads} | dict(item.values)


def _twin(position: Position, root: Values) -> Position | None:
    """An earlier sublayer that is this one in every respect, so that it can simply run again."""
    owners = {position.owners.get(name) for name in position.shapes(root)}
    owner = owners.pop() if len(owners) == 1 else None
    return owner if owner and (owner.borrows, owner.lends) == (position.borrows, position.lends) else None


def _sublayer(position: Position, root: Values) -> Call:
    item, keywords = position.item, _keywords(position.item, root)
    if position.borrows or position.lends:
        keywords["sharing"] = Call("parts.Sharing", {"borrows": position.borrows, "lends": position.lends})
    parts: dict[str, Any] = {"branch": Call(item.spec.module, keywords), "norm": _norm(item.norm, root)}
    if item.norm.startswith("post"):
        parts["post_norm"] = True
    if root["dropout"] and item.spec.slot in ("A", "M"):
        parts["dropout"] = root["dropout"]
    return Call("loops.Sublayer", parts, path=item.path, function=item.type.replace("-", "_"))


def _tied(call: Call, position: Position, calls: Mapping[Position, Call], root: Values) -> Call:
    for owner in dict.fromkeys(position.owners.values()):
        names = [name for name in position.owners if position.owners[name] is owner]
        call = Call("tying.tie", {"sublayer": call, "source": calls[owner], "names": names}, path=call.path)
    if position.repeats and (untied := [name for name in matrices(position, root) if name not in position.owners]):
        call = Call(
            "tying.start_from", {"sublayer": call, "source": calls[position.repeats], "names": untied}, path=call.path
        )
    return call
