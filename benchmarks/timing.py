"""Fair races, and their results as Markdown."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from statistics import median


def interleaved(
    contestants: Sequence[Callable[[], object]],
    rounds: int,
    most_seconds: float = math.inf,
    clock: Callable[[], float] = time.perf_counter,
) -> list[list[float]]:
    """Each one's seconds in each round, after a round to warm up."""
    seconds: list[list[float]] = [[] for _ in contestants]
    while len(seconds[0]) <= rounds and (len(seconds[0]) < 3 or sum(map(sum, seconds)) < most_seconds):
        for own, work in zip(seconds, contestants, strict=True):
            began = clock()
            work()
            own.append(clock() - began)
    return [own[1:] for own in seconds]


def ratio(above: Sequence[float], below: Sequence[float]) -> float:
    """Round by round, so that a slow minute cancels."""
    return median(one / other for one, other in zip(above, below, strict=True))


def print_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{title}\n\n| {' | '.join(headers)} |\n|---{'|--:' * (len(headers) - 1)}|", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
