"""Fenced blocks, and JSON as models write it."""

import ast
import json
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from nightloop.errors import InputError

_OPENING = re.compile(r"(?P<label>[^`]*?)(?P<fence>`{3,}|^\s*~{3,})(?P<info>[^`]*)")
_ON_ONE_LINE = re.compile(r"```(json)?[ \t]*(\{[^`\n]*)", re.IGNORECASE)
_STRING = r'"(?:[^"\\]|\\.)*+"?'
_COMMENT = re.compile(rf"({_STRING})|(?://|#)[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_BARE_MEMBER = re.compile(r'"\w+"\s*:')
"""The start of an object that has lost its braces."""
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[}}\]])", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class Block:
    """A fenced block."""

    info: str
    """What follows its opening fence, such as `json` or `python train.py`."""
    label: str
    """The last line of prose before it."""
    text: str

    @property
    def language(self) -> str:
        return re.split(r"[\s:]", self.info.lower())[0]


def split_blocks(text: str) -> tuple[str, list[Block]]:
    """Return the prose of a reply, and its fenced blocks. The last block need not be closed."""
    prose: list[str] = []
    blocks = []
    label = ""
    lines = iter(_ON_ONE_LINE.sub("```json\n\\2\n", text).split("\n"))
    for line in lines:
        opening = _OPENING.fullmatch(line)
        words = opening["label"] if opening else line
        prose.append(words)
        label = words.strip() or label
        if not opening:
            continue
        fence = opening["fence"].strip()
        content = []
        for inner in lines:
            if inner.rstrip().endswith(("}" + fence, "]" + fence)):
                content.append(inner.rstrip().removesuffix(fence))
                break
            if inner.strip().startswith(fence) and not inner.strip().strip(fence[0]):
                break
            content.append(inner)
        blocks.append(Block(info=opening["info"].strip(), label=label, text="\n".join(content)))
    return "\n".join(prose).strip(), blocks


def fenced(text: str, info: str = "") -> str:
    """Put a text in a fence that nothing in it can close."""
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}{info}\n{text.rstrip()}\n{fence}"


def read_json(text: str) -> Any:
    """Read the JSON value that a text begins with. Comments, trailing commas and Python's spelling are allowed."""
    without_comments = _COMMENT.sub(r"\1", text).strip()
    if _BARE_MEMBER.match(without_comments):
        without_comments = f"{{{without_comments}}}"
    try:
        value, _ = json.JSONDecoder(strict=False).raw_decode(_TRAILING_COMMA.sub(r"\1", without_comments))
    except json.JSONDecodeError as error:
        with suppress(SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
            return _python_literal(text)
        raise InputError(f"The JSON is malformed: {error.msg}, at line {error.lineno}, column {error.colno}.") from None
    except (RecursionError, ValueError):
        raise InputError("The JSON is nested too deep, or has a number that is too long.") from None
    return value


def _python_literal(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):
        return json.loads(json.dumps(ast.literal_eval(text.strip())))
