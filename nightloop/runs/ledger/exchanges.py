"""The record of what the built-in agent asked its model. Its rounds, tokens and spend are counted from this alone."""

import json
from dataclasses import asdict, dataclass
from enum import StrEnum

from nightloop.runs.ledger.rows import Row


class Fate(StrEnum):
    """What became of a request."""

    ASKED = "asked"
    """It is on its way, or was when the agent ended."""
    UNANSWERED = "unanswered"
    RECEIVED = "received"
    """Its reply is being checked, or was when the agent ended."""
    REFUSED = "refused"
    SUBMITTED = "submitted"


@dataclass(frozen=True, kw_only=True)
class Exchange:
    """One request and its reply. It is stored before it is sent, so that no kill can hide it."""

    id: int | None = None
    round: int
    began: float
    seconds: float | None = None
    model: str
    messages: list[dict[str, str]]
    reply: str = ""
    prompt_tokens: int
    reply_tokens: int = 0
    estimated: bool = True
    """Whether the tokens are our estimate, as the endpoint reported none."""
    dollars: float | None = None
    """None if there is no price, and the endpoint reported no cost."""
    outcome: Fate = Fate.ASKED
    detail: str = ""
    """The hypothesis of a submission, or else what went wrong."""
    submission: int | None = None


def exchange_to_row(exchange: Exchange) -> Row:
    return asdict(exchange) | {"messages": json.dumps(exchange.messages)}


def exchange_from_row(row: Row) -> Exchange:
    decoded = {
        "messages": json.loads(row["messages"]),
        "estimated": bool(row["estimated"]),
        "outcome": Fate(row["outcome"]),
    }
    return Exchange(**(row | decoded))


@dataclass(frozen=True, kw_only=True)
class Usage:
    """The totals of a search's exchanges. A round counts once the model has replied in it."""

    rounds: int
    replies: int
    submitted: int
    tokens: int
    dollars: float | None


USAGE = """
    SELECT
        count(DISTINCT round) FILTER (WHERE outcome NOT IN ('asked', 'unanswered')) AS rounds,
        count(*) FILTER (WHERE outcome NOT IN ('asked', 'unanswered')) AS replies,
        count(submission) AS submitted,
        coalesce(sum(prompt_tokens + reply_tokens), 0) AS tokens,
        sum(dollars) AS dollars
    FROM exchanges
"""
