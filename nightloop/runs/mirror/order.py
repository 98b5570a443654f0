"""Labels that sort as a list does. When the list changes few labels do, since each costs a request to a server."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence

DIGITS = 24
USUAL_GAP = 10**17
"""It can be halved 56 times, and leaves room for ten million items."""


def order_labels(items: Sequence[str], earlier: Mapping[str, str]) -> dict[str, str]:
    """Label the items so that the labels sort in their order, keeping as many of the `earlier` labels as can be."""
    numbers = {item: int(earlier[item]) for item in items if earlier.get(item, "").isdecimal()}
    kept = _longest_rise(numbers)
    labels = _fill_in(items, kept) or _fill_in(items, {})
    return {item: f"{number:0{DIGITS}}" for item, number in labels.items()}


def _longest_rise(numbers: Mapping[str, int]) -> dict[str, int]:
    """The longest subsequence whose numbers rise, by patience sorting."""
    last_of_length: list[str] = []
    before: dict[str, str | None] = {}
    for item, number in numbers.items():
        length = bisect_left(last_of_length, number, key=numbers.__getitem__)
        before[item] = last_of_length[length - 1] if length else None
        last_of_length[length : length + 1] = [item]
    rise = {}
    link = last_of_length[-1] if last_of_length else None
    while link is not None:
        rise[link] = numbers[link]
        link = before[link]
    return rise


def _fill_in(items: Sequence[str], kept: Mapping[str, int]) -> dict[str, int]:
    """Number the items between those that are kept. The result is empty if some gap is too narrow."""
    numbers = dict(kept)
    low = 0
    waiting: list[str] = []
    for item in [*items, None]:
        if item is not None and item not in kept:
            waiting.append(item)
            continue
        high = 10**DIGITS if item is None else kept[item]
        gap = min((high - low) // (len(waiting) + 1), USUAL_GAP)
        if waiting and gap < 1:
            return {}
        numbers.update((new, low + place * gap) for place, new in enumerate(waiting, 1))
        low = high
        waiting = []
    return numbers
