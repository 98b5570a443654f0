"""The one shortest spelling of a setting, and its description length."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from nightloop.models.fields import Values, without_defaults
from nightloop.models.setting import Item, LayerLoop, Loop, Operation, Setting, TimeLoop
from nightloop.models.specs.frame import CACHE_SHARES, LM_HEAD, MAX_ITEMS, NORM, ROOT, WEIGHT_SHARES

Json = dict[str, Any]


def nodes(document: object) -> int:
    """N: the number of object keys written."""
    if isinstance(document, dict):
        return len(document) + sum(map(nodes, document.values()))
    return sum(map(nodes, document)) if isinstance(document, list) else 0


@lru_cache(16384)
def description_length(setting: Setting) -> int:
    return nodes(canonical(setting))


def canonical(setting: Setting) -> Json:
    """Among equally short spellings the first wins: norms in the widest scope, `share` before `share_weights`."""
    spellings = (
        without_defaults(setting.root, ROOT, {})
        | _norm(norm, NORM.default)
        | {
            "forward": [
                *(min(_spell_loop(loop, setting.root, norm), key=nodes) for loop in setting.loops),
                {"lm_head": without_defaults(setting.head, LM_HEAD, setting.root)},
            ]
        }
        for norm in _norms_worth_stating([item for loop in setting.loops for item in loop.items], NORM.default)
    )
    return min(spellings, key=nodes)


def _norms_worth_stating(items: list[Item], inherited: str) -> list[str]:
    used = {item.norm for item in items if item.spec.slot != "operation"}
    return [*(norm for norm in NORM.domain if norm in used and norm != inherited), inherited]


def _norm(norm: str, inherited: str) -> Json:
    return {} if norm == inherited else {"norm": norm}


def _spell_loop(loop: Loop, root: Values, inherited: str) -> Iterator[Json]:
    if isinstance(loop, Operation):
        yield loop.expanded(root)
        return
    if isinstance(loop, TimeLoop):
        yield {"time_loop": {"body": [item.stated(root) | _norm(item.norm, "none") for item in loop.items]}}
        return
    for norm in _norms_worth_stating(loop.items, inherited):
        for share_weights in (False, True) if loop.share else (False,):
            tables = [_spell_slot(loop, slot, root, norm, share_weights) for slot in loop.slots]
            if max(map(len, tables)) > MAX_ITEMS:
                continue
            written: Json = {"iteration": loop.depth} | _norm(norm, inherited)
            if share_weights:
                written["share_weights"] = True
            if listed := sorted(name for name in loop.share if name in CACHE_SHARES or not share_weights):
                written["share"] = {name: list(map(list, loop.share[name])) for name in listed}
            yield {"layer_loop": written | loop.wiring(root) | {"body": [entry for table in tables for entry in table]}}


def _spell_slot(loop: LayerLoop, slot: str, root: Values, norm: str, share_weights: bool) -> list[Json]:
    """One entry for each set of layers that a single item can serve. The largest set is the default."""
    items = loop.slots[slot]
    served: dict[int, list[int]] = {}
    for layer, item in enumerate(items, 1):
        first = loop.producer(WEIGHT_SHARES[slot], layer) if share_weights else items.index(item) + 1
        served.setdefault(first, []).append(layer)
    default, *replacements = sorted(served.values(), key=len, reverse=True)

    def spell(layers: list[int]) -> Json:
        item = items[layers[0] - 1]
        return item.stated(root) | _norm(item.norm, norm)

    return [spell(default), *(spell(layers) | {"layers": layers} for layers in replacements)]
