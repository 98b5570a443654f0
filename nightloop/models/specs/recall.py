"""The fields and the sizes of recall. It reaches both the embedding and the logits, so it belongs to the root."""

from nightloop.models.fields import Condition, Fields, Integer, Integers, Values
from nightloop.models.specs.base import Shapes

HIGHEST_ORDER = 8
ENTRY_BYTES = 8

_WITH_RECALL = Condition("recall is above 0", lambda v: v["recall"] > 0)
_WITH_MEMORY = Condition("memory_rows is above 0", lambda v: v["memory_rows"] > 0)


def _orders(doc: str, only_if: Condition, default: list[int], *others: list[int]) -> Integers:
    return Integers(
        doc,
        default=default,
        low=1,
        high=HIGHEST_ORDER,
        count=(1, HIGHEST_ORDER),
        as_set=True,
        domain=(default, *others),
        only_if=only_if,
    )


RECALL: Fields = {
    "recall": Integer(
        "how many followers of each suffix are recalled from the sequence; 0 is no recall",
        default=0,
        low=0,
        high=32,
        domain=(0, 4, 8),
    ),
    "recall_orders": _orders("the lengths of those suffixes", _WITH_RECALL, [1, 2, 3, 5, 8], [1, 2, 4], [1, 2, 3, 5]),
    "memory_rows": Integer(
        "the rows of the memory of the training text; 0 is none",
        default=0,
        low=0,
        high=2**26,
        domain=(0, 2**17, 2**19),
        only_if=_WITH_RECALL,
    ),
    "memory_slots": Integer(
        "how many followers a row holds", default=32, high=64, domain=(8, 16, 32), only_if=_WITH_MEMORY
    ),
    "memory_orders": _orders("the lengths of its suffixes", _WITH_MEMORY, [2, 3, 4, 6], [2, 3, 4], [2, 3, 5]),
}


def shapes(root: Values, head_width: int) -> Shapes:
    """Give the shape of each of recall's parameters."""
    groups = min(root["recall"], 2) * len(root["recall_orders"])
    if root["memory_rows"]:
        groups += len(root["memory_orders"])
    return {
        "evidence": (root["d_model"], 2 * groups),
        "trust": (2 * groups + 1, head_width),
        "usual_trust": (2 * groups + 1,),
    }


def activations(root: Values) -> int:
    """Estimate how many numbers training keeps for each token. Most are copies of the logits."""
    followers = root["recall"] * len(root["recall_orders"])
    if root["memory_rows"]:
        followers += root["memory_slots"] * len(root["memory_orders"])
    return 3 * root["vocab_size"] + 2 * root["d_model"] + 6 * followers


def memory_bytes(root: Values) -> int:
    return ENTRY_BYTES * root["memory_rows"] * root["memory_slots"]
