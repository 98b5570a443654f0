"""A model's edits to files: the forms in which it writes them, and making them."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from nightloop.agent.markdown import Block
from nightloop.errors import InputError

SEARCH_SHOWN = 80
_SEARCH = re.compile(r"\s*<{4,} ?SEARCH\s*")
_DIVIDER = re.compile(r"\s*={5,9}\s*")
_REPLACE = re.compile(r"\s*>{4,} ?REPLACE\s*")
_FILE_KEYS = ("file", "path", "filename", "name")
_OLD_KEYS = ("search", "old", "find", "old_string", "old_text")
_NEW_KEYS = ("replace", "new", "new_string", "new_text", "content")


@dataclass(frozen=True, kw_only=True)
class Edit:
    """The replacement of some text in a file."""

    place: str
    """Words that name the file. They may be empty, or be prose that names none."""
    old: str | None
    """None stands for the whole file."""
    new: str
    may_be_an_excerpt: bool = False
    """Whether it is a plain block of code, which is only assumed to be a whole file."""


def take_replacements(reply: str) -> tuple[str, list[Edit]]:
    """Return a reply without its SEARCH/REPLACE blocks, and the edits that those are."""
    rest: list[str] = []
    edits = []
    lines = iter(reply.split("\n"))
    for line in lines:
        if not _SEARCH.fullmatch(line):
            rest.append(line)
            continue
        old = _lines_until(_DIVIDER, lines)
        new = _lines_until(_REPLACE, lines)
        place = "\n".join(rest[-3:])
        if rest and re.fullmatch(r"[\w./\\-]+", rest[-1].strip()):  # the file's name is no prose
            rest.pop()
        edits.append(Edit(place=place, old=old, new=new))
    return "\n".join(rest), edits


def _lines_until(marker: re.Pattern[str], lines: Iterable[str]) -> str:
    taken: list[str] = []
    for line in lines:
        if marker.fullmatch(line):
            return "\n".join(taken)
        taken.append(line)
    raise InputError("An edit needs three marker lines: <<<<<<< SEARCH, ======= and >>>>>>> REPLACE.")


def edits_in_diff(diff: str) -> list[Edit]:
    """Read a unified diff. Each hunk is found by its text, as models get line numbers wrong."""
    edits = []
    for part in re.split(r"(?m)^(?:diff .*\n(?:index .*\n)?)?--- .*\n(?=\+\+\+ )", diff.rstrip("\n")):
        place = ""
        if part.startswith("+++ "):
            place, _, part = part.partition("\n")
        for hunk in filter(str.strip, re.split(r"(?m)^@@.*\n", part)):
            lines = [line for line in hunk.removesuffix("\n").split("\n") if not line.startswith("\\")]
            old = "\n".join(line[1:] for line in lines if not line.startswith("+"))
            new = "\n".join(line[1:] for line in lines if not line.startswith("-"))
            edits.append(Edit(place=place.replace("+++ b/", ""), old=old, new=new))
    return edits


def edits_in_json(written: Any) -> list[Edit]:
    """Read a list of objects with a file, a search and a replacement, or an object of whole files by name."""
    if isinstance(written, dict) and not written.keys() & set(_NEW_KEYS):
        written = [{"file": name, "content": text} for name, text in written.items()]
    if not isinstance(written, list):
        written = [written] if written else []
    edits = []
    for entry in written:
        new = _text_under(entry, _NEW_KEYS)
        if new is None:
            raise InputError('An edit must be like {"file": NAME, "search": OLD TEXT, "replace": NEW TEXT}.')
        edits.append(Edit(place=_text_under(entry, _FILE_KEYS) or "", old=_text_under(entry, _OLD_KEYS), new=new))
    return edits


def _text_under(entry: Any, keys: Iterable[str]) -> str | None:
    if not isinstance(entry, dict):
        return None
    return next((entry[key] for key in keys if isinstance(entry.get(key), str)), None)


def whole_file(block: Block) -> Edit:
    """Return the edit that puts a block in the place of the file that its fence or its label names."""
    return Edit(place=f"{block.label}\n{block.info}", old=None, new=block.text + "\n", may_be_an_excerpt=True)


def apply_edits(files: Mapping[str, str], edits: Iterable[Edit], others: Collection[str] = ()) -> dict[str, str]:
    """Return the files that the edits change, with their new text. `others` are files that may not be edited."""
    texts = dict(files)
    for edit in edits:
        name = _file_of(edit, texts, others)
        texts[name] = _edited(name, texts[name], edit)
    return {name: text for name, text in texts.items() if text != files[name]}


def _file_of(edit: Edit, texts: Mapping[str, str], others: Collection[str]) -> str:
    """Return the file that an edit names, or else the only one that it could be meant for."""
    editable = ", ".join(texts)
    name = _named_file(edit.place, [*texts, *others])
    if name and name in texts:
        return name
    if name:
        raise InputError(f"{name[:SEARCH_SHOWN]} may not be edited. Edit only {editable}.")
    possible = [name for name, text in texts.items() if edit.old and edit.old in text] or list(texts)
    if len(possible) > 1:
        raise InputError(f"Write the file's name on the line before each edit: one of {editable}.")
    return possible[0]


def _named_file(place: str, known: Collection[str]) -> str | None:
    """Return the last known file that some words name, or an unknown one whose name stands alone on a line."""
    for line in reversed(place.replace("\\", "/").split("\n")):
        for name in sorted(known, key=len, reverse=True):
            if name in line and re.search(rf"(?<![\w./-])(?:\./)?{re.escape(name)}(?![\w/-]|\.\w)", line):
                return name
        bare = line.strip(" `*#:")
        if re.fullmatch(r"[\w./-]*\.\w+", bare):
            with_that_ending = [name for name in known if name.endswith(f"/{bare}")]
            return with_that_ending[0] if len(with_that_ending) == 1 else bare
    return None


def _edited(name: str, text: str, edit: Edit) -> str:
    if edit.old is None:
        if edit.may_be_an_excerpt and 2 * len(edit.new) < len(text):
            raise InputError(f"That is only a part of {name}. Send SEARCH/REPLACE blocks, or the whole file.")
        return edit.new
    if not edit.old.strip():
        raise InputError(f"A SEARCH part is empty. Copy some lines of {name} into it.")

    pattern = r"[ \t]*\n".join(re.escape(line.rstrip()) for line in edit.old.split("\n"))
    # `rate = 1` is meant as a whole line, if there is one, and not as the start of `rate = 10`.
    matches = list(re.finditer(rf"(?m)^{pattern}[ \t]*$", text)) or list(re.finditer(re.escape(edit.old), text))
    beginning = edit.old.strip().partition("\n")[0][:SEARCH_SHOWN]
    if not matches:
        raise InputError(f"The SEARCH text that begins {beginning!r} is not in {name}. Copy the lines exactly.")
    if len(matches) > 1:
        raise InputError(f"The SEARCH text {beginning!r} is in {name} {len(matches)} times. Add the lines around it.")
    [match] = matches
    return text[: match.start()] + edit.new + text[match.end() :]
