"""The caps on the agent's rounds, tokens and spend. They hold over a whole search."""

from nightloop.config.chat_agent import ChatAgent
from nightloop.config.loop_yaml import Loop
from nightloop.runs.ledger.exchanges import Usage

MILLION = 1_000_000


def price_of(agent: ChatAgent, prompt_tokens: int, reply_tokens: int) -> float | None:
    """Return the dollars that a request costs, or None if loop.yaml gives no prices."""
    if agent.input_price is None or agent.output_price is None:
        return None
    return (prompt_tokens * agent.input_price + reply_tokens * agent.output_price) / MILLION


def bar_to_a_round(loop: Loop, usage: Usage) -> str | None:
    """Return the limit that allows no more rounds, if one does."""
    if usage.rounds >= loop.max_rounds:
        return f"the limit of {loop.max_rounds} rounds is reached"
    return bar_to_a_request(loop, usage, tokens=0, dollars=0)


def bar_to_a_request(loop: Loop, usage: Usage, tokens: int, dollars: float | None) -> str | None:
    """Return the limit that a request could pass, if it took all of those tokens and dollars."""
    spent = usage.dollars or 0
    if usage.tokens >= loop.max_tokens:
        return f"the limit of {loop.max_tokens:,} tokens is reached"
    if spent >= loop.max_spend:
        return f"the limit of ${loop.max_spend:g} is reached"
    if usage.tokens + tokens > loop.max_tokens:
        return f"another request could pass the limit of {loop.max_tokens:,} tokens"
    if spent + (dollars or 0) > loop.max_spend:
        return f"another request could pass the limit of ${loop.max_spend:g}"
    return None
