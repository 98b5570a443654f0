"""Conversations as text. Three noncharacters stand for the marks, which become ids and are never spelled."""

import re
from collections.abc import Iterable
from typing import Any

MARKS = {"end": "\ufdd0", "user": "\ufdd1", "assistant": "\ufdd2"}
ANY_MARK = re.compile("([\ufdd0-\ufdd2])")
ROLES = {"system": "user", "developer": "user", "user": "user", "human": "user", "assistant": "assistant"}
Turn = tuple[str, str]
"""`user` or `assistant`, and what was said."""


def plain(text: str) -> str:
    """So that no text can pass for a mark."""
    return ANY_MARK.sub("\ufffd", text)


def read_turns(messages: Any) -> list[Turn]:
    """From OpenAI's form. A system message is a turn of the user's."""
    if not isinstance(messages, list) or not messages:
        raise ValueError('messages must list objects such as {"role": "user", "content": "..."}')
    turns = []
    for message in messages:
        own = {key.lower(): value for key, value in message.items()} if isinstance(message, dict) else {}
        if (role := str(own.get("role")).strip().lower()) not in ROLES:
            raise ValueError(f"a message's role is {role[:40]!r}, and must be system, user or assistant")
        content = own.get("content")
        parts = (
            [part.get("text") if isinstance(part, dict) else None for part in content]
            if isinstance(content, list)
            else [content]
        )
        if not all(isinstance(part, str) for part in parts):
            raise ValueError("a message's content must be text")
        turns.append((ROLES[role], "".join(map(str, parts))))
    return turns


def as_document(turns: Iterable[Turn]) -> str:
    """The last turn is closed by the document's own end."""
    return MARKS["end"].join(MARKS[role] + plain(text) for role, text in turns)
