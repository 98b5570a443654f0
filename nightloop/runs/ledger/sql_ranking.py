"""The leaderboard's order, worked out by SQLite, so that a view need load only the rows that it shows."""

import sqlite3

from nightloop.config.constraints import MEMORY_ENTRIES
from nightloop.config.objective import Objective
from nightloop.runs.ledger.records import FOUL

# The order of `History.in_order`, but for the champion. A property test holds the two equal.
_RANKED_CANDIDATES = """
    SELECT candidate FROM trials
    GROUP BY candidate
    HAVING count(score) AND NOT total(state = 'rejected' AND instr(reason, :foul) = 1)
    ORDER BY
        count(score) = total(starved),                     -- last, those whose every score is starved
        NOT ({feasible}) AND count(score) > total(starved),  -- before them, the infeasible
        max(at_fault) AND count(score) > total(starved),   -- before them, those that failed on a seed
        :sign * avg(score) FILTER (WHERE NOT starved),
        min(id)
"""
# Whether a candidate keeps the constraint with this number. The names of a trial's numbers are `Trial.measures`.
_KEEPS = """coalesce(
    avg(coalesce(
        (SELECT sum(value) FROM json_each(metrics)
            WHERE key = :metric{number} OR (key = :memory AND :metric{number} = 'parameters')),
        CASE :metric{number}
            WHEN :score THEN score
            WHEN 'seconds' THEN seconds
            WHEN 'tokens_per_second' THEN nullif(tokens / seconds, 0)
        END
    )) FILTER (WHERE score IS NOT NULL AND NOT starved) BETWEEN :low{number} AND :high{number},
    FALSE
)"""


def ranked_candidates(connection: sqlite3.Connection, objective: Objective) -> list[str]:
    """The ids of all candidates that have a score, best first. It takes every trial to be comparable."""
    arguments = {"foul": FOUL, "sign": objective.loss(1), "score": objective.metric}
    arguments["memory"] = MEMORY_ENTRIES if objective.bounds_the_memory else None
    conditions = ["TRUE"]
    for number, constraint in enumerate(objective.constraints):
        low, high = constraint.allowed
        arguments |= {f"metric{number}": constraint.metric, f"low{number}": low, f"high{number}": high}
        conditions.append(_KEEPS.format(number=number))
    query = _RANKED_CANDIDATES.format(feasible=" AND ".join(conditions))
    return [candidate for [candidate] in connection.execute(query, arguments)]
