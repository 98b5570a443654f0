"""What the tuner has learnt, in words: where each parameter does best, and which edits led to the leader."""

from collections.abc import Iterator
from statistics import median, mode

from nightloop.config.recipe import Value
from nightloop.config.space import Space, is_number
from nightloop.hooks.brief.ideas import label
from nightloop.runs.ledger.history import History
from nightloop.search.design import Design
from nightloop.search.proposal import design_edit

FEWEST_CANDIDATES = 8
"""Fewer say nothing about a parameter."""
LEADERS = 10
"""The leaders are the best third of the candidates, and at most this many."""


def findings(space: Space, history: History) -> Iterator[str]:
    ranked = [candidate for candidate in history.ranked() if not history.is_infeasible(candidate.id)]
    if len(ranked) < FEWEST_CANDIDATES:
        return
    from nightloop.search.learnt import learnt  # loads SciPy, which `submit` and `note` seldom need

    yield from learnt(history, space)
    leaders = ranked[: min(LEADERS, round(len(ranked) / 3))]
    typical = [f"{name} {_typical([leader.params.get(name) for leader in leaders])}" for name in space]
    if typical:
        yield f"Typical of the best {len(leaders)}: {', '.join(typical)}"

    leader = ranked[0]
    start = history.lineage(leader)[0]
    if not leader.code and start.setting_id != leader.setting_id:
        edit = design_edit(Design.of(start), Design.of(leader))
        yield f"From {label(history, start)} to the leader, {label(history, leader)}: {edit}"


def _typical(values: list[Value]) -> str:
    """The median of a parameter, or its commonest value if it is not always a number."""
    if all(map(is_number, values)):
        return f"{median(values):.3g}"
    return mode(map(str, values))
