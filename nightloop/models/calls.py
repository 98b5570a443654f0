"""The constructor calls that make a setting's model, as data. The compiler makes them; the exporter prints them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from nightloop.models.fields import Values
from nightloop.models.layout import Position, matrices, positions
from nightloop.models.setting import Item, LayerLoop, Loop, Operation, Setting, TimeLoop

ROOT_PATH = "the root"


@dataclass(frozen=True, eq=False)
class Call:
    """A call of `file.name` under `models/modules`. A Call that is used in two places makes one object."""

    target: str
    keywords: Mapping[str, Any] = field(default_factory=dict)
    """Plain values, Calls and lists of either. Their order is the order in which weights are drawn."""
    _: KW_ONLY
    name: str = ""
    """The variable that holds the result in an export."""
    path: str = ""
    """The place in the JSON that it comes from."""
    function: str = ""
    """If set, an export wraps the call in a function named after this, which serves every equal call."""


GRAPH = Call("graph.Wiring", name="graph", path=ROOT_PATH)
"""The connectome. The compiler gives it the task's file, and in an export it finds the file by itself."""


def model_call(setting: Setting) -> Call:
    """Return the call that makes the whole model. All other calls are among its keywords."""
    embedding = _embedding(setting.root)
    counts: Counter[str] = Counter()
    loops = [_loop(loop, index, setting.root, counts) for index, loop in enumerate(setting.loops)]
    keywords = {"embedding": embedding, "loops": loops, "head": _head(setting, embedding)}
    if setting.root["recall"]:
        keywords["recall"] = _recall(setting)
    return Call("model.LanguageModel", keywords)


def _embedding(root: Values) -> Call:
    width = root["d_model"]
    keywords = {
        "vocab_size": root["vocab_size"],
        "d_model": width,
        "max_len": root["max_len"] if root["positions"] == "learned" else 0,
        "bigram": _bigram(root),
        "norm": _norm(root["embed_norm"], width),
        "smear": Call("smear.SmearGate", {"d_model": width}) if root["smear"] else None,
    }
    if root["embed_std"]:
        keywords["std"] = root["embed_std"]
    if root["dropout"]:
        keywords["dropout"] = root["dropout"]
    return Call("model.Embedding", keywords, name="embedding", path=ROOT_PATH)


def _bigram(root: Values) -> Call | None:
    if not root["bigram_buckets"]:
        return None
    keywords = {"d_model": root["d_model"], "buckets": root["bigram_buckets"], "width": root["bigram_dim"]}
    return Call("hashing.BigramHash", keywords)


def _head(setting: Setting, embedding: Call) -> Call:
    head = setting.head
    keywords = {
        "vocab_size": setting.root["vocab_size"],
        "d_model": setting.head_width,
        "norm": _norm(head["norm"], setting.head_width),
        "transform_act": setting.root["act"] if head["transform"] else None,
        "bias": head["bias"],
        "tied_to": embedding if head["tie_embedding"] else None,
    }
    if head["soft_cap"]:
        keywords["soft_cap"] = head["soft_cap"]
    return Call("model.Head", keywords, name="head", path=f"forward[{len(setting.loops)}].lm_head")


def _recall(setting: Setting) -> Call:
    root = setting.root
    memory = None
    if root["memory_rows"]:
        memory = Call("recall.Memory", {name: root[name] for name in ("memory_rows", "memory_slots", "memory_orders")})
    keywords = {
        "d_model": root["d_model"],
        "head_width": setting.head_width,
        "recall": root["recall"],
        "recall_orders": root["recall_orders"],
        "memory": memory,
    }
    return Call("recall.Recall", keywords, name="recall", path=ROOT_PATH)


def _norm(kind: str, width: int) -> Call | None:
    if kind == "none":
        return None
    if "layer" in kind:
        return Call("norms.LayerNorm", {"width": width})
    return Call("norms.RmsNorm", {"width": width})


def _loop(loop: Loop, index: int, root: Values, counts: Counter[str]) -> Call:
    """Return the call for `forward[index]`. `counts` numbers the variables of sublayers, across all loops."""
    sublayers = _sublayers(loop, root, counts)
    keywords: dict[str, Any] = {"sublayers": list(sublayers.values())}
    if isinstance(loop, Operation):
        if not loop.item.spec.adds_to_stream:
            keywords["residual"] = False
        return Call("loops.Chain", keywords, name=f"loop{index}", path=loop.item.path)
    if isinstance(loop, TimeLoop):
        keywords["residual"] = False
        return Call("loops.Chain", keywords, name=f"loop{index}", path=f"forward[{index}].time_loop")

    keywords |= _residual_keywords(loop, list(sublayers), root)
    call = Call(loop.residual_spec.module, keywords, name=f"loop{index}", path=f"forward[{index}].layer_loop")
    brain = loop.extras.get("brain")
    if brain is None:
        return call
    return Call(brain.spec.module, {"loop": call} | _keywords(brain, root), name=f"brain{index}", path=brain.path)


def _residual_keywords(loop: LayerLoop, sublayers: list[Position], root: Values) -> dict[str, Any]:
    spec = loop.residual_spec
    keywords = {name: root[name] for name in spec.reads}
    keywords |= {name: loop.residual[name] for name in spec.fields}
    if loop.residual["type"] == "parallel":
        keywords["beside_previous"] = [position.item.spec.slot == "M" for position in sublayers]
    return keywords


def _sublayers(loop: Loop, root: Values, counts: Counter[str]) -> dict[Position, Call]:
    """Return the call for each sublayer that runs, in order."""
    calls: dict[Position, Call] = {}
    for position in positions(loop, root):
        if position.item.spec.slot == "attachment":
            continue
        identical = _identical_earlier(position, root)
        if identical:
            calls[position] = calls[identical]
            continue
        stem = position.item.spec.slot.lower()
        counts[stem] += 1
        call = _with_shared_weights(_sublayer(position, root), position, calls, root)
        calls[position] = replace(call, name=f"{stem}{counts[stem]}")
    return calls


def _keywords(item: Item, root: Values) -> dict[str, Any]:
    """Return the keywords of a mechanism's module: what it reads from the root, and then its fields."""
    return item.spec.keywords({**root, "graph": GRAPH, **item.values})


def _identical_earlier(position: Position, root: Values) -> Position | None:
    """Find an earlier sublayer that is this one in every respect, so that it can simply run again."""
    owners = {position.owners.get(name) for name in position.shapes(root)}
    if len(owners) != 1:
        return None
    [owner] = owners
    if owner and owner.borrows == position.borrows and owner.lends == position.lends:
        return owner
    return None


def _sublayer(position: Position, root: Values) -> Call:
    item = position.item
    branch_keywords = _keywords(item, root)
    if position.borrows or position.lends:
        branch_keywords["sharing"] = Call("parts.Sharing", {"borrows": position.borrows, "lends": position.lends})
    keywords: dict[str, Any] = {
        "branch": Call(item.spec.module, branch_keywords),
        "norm": _norm(item.norm, root["d_model"]),
    }
    if item.norm.startswith("post"):
        keywords["post_norm"] = True
    if root["dropout"] and item.spec.slot in ("A", "M"):
        keywords["dropout"] = root["dropout"]
    return Call("loops.Sublayer", keywords, path=item.path, function=item.type.replace("-", "_"))


def _with_shared_weights(call: Call, position: Position, earlier: Mapping[Position, Call], root: Values) -> Call:
    """Wrap a sublayer's call in those that tie its weights to earlier ones, or start them from the same values."""
    for owner in dict.fromkeys(position.owners.values()):
        tied = [name for name in position.owners if position.owners[name] is owner]
        call = Call("tying.tie", {"sublayer": call, "source": earlier[owner], "names": tied}, path=call.path)
    if position.repeats:
        untied = [name for name in matrices(position, root) if name not in position.owners]
        if untied:
            keywords = {"sublayer": call, "source": earlier[position.repeats], "names": untied}
            call = Call("tying.start_from", keywords, path=call.path)
    return call
