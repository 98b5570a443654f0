"""Chooses in SQL the few candidates that a view of the leaderboard's first rows needs, so that only they are loaded."""

import json
import sqlite3

from nightloop.config.constraints import MEMORY_ENTRIES
from nightloop.runs.ledger.costs import MEASURED_TRIALS
from nightloop.runs.ledger.metadata import Metadata
from nightloop.runs.ledger.records import FOUL

NEAR_TIES = 8
"""An excerpt loads this many more candidates than it shows, since SQL and Python may round near ties apart."""

# A trial's rung. It is NULL at the final budget, and in a search without a ladder.
_RUNG = "CASE WHEN budget != :final THEN budget END"

# The order of `History.in_order`, but for the champion, with a row for each rung at which a candidate has a score.
# A property test holds the two equal.
_RANKED_CANDIDATES = f"""
    SELECT candidate FROM trials
    WHERE candidate NOT IN (SELECT candidate FROM trials WHERE state = 'rejected' AND instr(reason, :foul) = 1)
    GROUP BY candidate, {_RUNG}
    HAVING count(score) > total(starved)
    ORDER BY
        {_RUNG} DESC NULLS FIRST,
        NOT ({{feasible}}),  -- last of a rung, the infeasible
        max(at_fault),     -- before them, those that failed on a seed
        :sign * avg(score) FILTER (WHERE NOT starved),
        min(id)
"""
_STARVED_CANDIDATES = """
    SELECT candidate FROM trials
    WHERE candidate IN (SELECT candidate FROM trials WHERE starved)
    GROUP BY candidate
    HAVING NOT total(state = 'rejected' AND instr(reason, :foul) = 1)
    ORDER BY min(id)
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

_SHOWN_CANDIDATES = """
    WITH
        best AS (SELECT value FROM json_each(:best)),
        champions AS (SELECT challenger FROM verdicts WHERE ruling IN ('first', 'better'))
    SELECT * FROM best
    UNION SELECT * FROM champions
    UNION SELECT parent FROM candidates WHERE (id IN best OR id IN champions) AND parent IS NOT NULL
    UNION SELECT candidate FROM trials WHERE state = 'running'
    UNION SELECT challenger FROM verdicts WHERE id = (SELECT max(id) FROM verdicts)
"""
# Each candidate that was rerun, and whether its scores were all the same.
_RERUN_CANDIDATES = f"""
    SELECT candidate, min(score) = max(score) FROM trials
    WHERE score IS NOT NULL AND NOT starved
    GROUP BY candidate, {_RUNG}
    HAVING count(*) > 1
"""
# One candidate of each rung, and those whose trials `measured_cost` reads.
_CANDIDATES_OF_A_LADDER = """
    SELECT min(candidate) FROM trials GROUP BY budget
    UNION SELECT candidate FROM (
        SELECT candidate FROM trials
        WHERE score IS NOT NULL AND NOT starved AND budget AND started AND ended
        ORDER BY id DESC LIMIT :measured
    )
"""


def ranked_candidates(connection: sqlite3.Connection, metadata: Metadata) -> list[str]:
    """The ids of all candidates that have a score, best first. It takes every trial to be under present conditions."""
    objective = metadata.objective
    arguments = {"foul": FOUL, "sign": objective.loss(1), "score": objective.metric, "final": metadata.final_budget}
    arguments["memory"] = MEMORY_ENTRIES if objective.bounds_the_memory else None
    conditions = ["TRUE"]
    for number, constraint in enumerate(objective.constraints):
        low, high = constraint.allowed
        arguments |= {f"metric{number}": constraint.metric, f"low{number}": low, f"high{number}": high}
        conditions.append(_KEEPS.format(number=number))
    ranked = _ids(connection, _RANKED_CANDIDATES.format(feasible=" AND ".join(conditions)), **arguments)
    starved = _ids(connection, _STARVED_CANDIDATES, foul=FOUL)
    return list(dict.fromkeys(ranked + starved))


def candidates_of_an_excerpt(
    connection: sqlite3.Connection, metadata: Metadata, ranked: list[str], top: int
) -> list[str]:
    """The best candidates, the champions, the parents of both, the running ones and the latest challenger.

    With them come those that show whether seeds matter, which rungs a ladder has, and what its trials cost.
    """
    chosen = _ids(connection, _SHOWN_CANDIDATES, best=json.dumps(ranked[: top + NEAR_TIES]))
    reruns = connection.execute(_RERUN_CANDIDATES, {"final": metadata.final_budget}).fetchall()
    if any(has_repeated for _, has_repeated in reruns):
        chosen += [candidate for candidate, _ in reruns]
    if metadata.final_budget:
        chosen += _ids(connection, _CANDIDATES_OF_A_LADDER, measured=MEASURED_TRIALS)
    return chosen


def _ids(connection: sqlite3.Connection, query: str, **arguments: object) -> list[str]:
    return [candidate for [candidate] in connection.execute(query, arguments)]
