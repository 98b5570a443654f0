"""Small operations on text that several layers share."""

import re


def one_line(text: str, longest: int) -> str:
    """Return the text on one line, cut to a length."""
    line = " ".join(text.split())
    if len(line) > longest:
        return line[:longest] + "..."
    return line


def size_in_bytes(text: str) -> int:
    return len(text.encode(errors="replace"))


def key_of(column: str) -> str:
    """Return a column's name in a form under which `Pre Root ID` and `pre_root_id` are the same."""
    return re.sub(r"[\W_]", "", column.lower())
