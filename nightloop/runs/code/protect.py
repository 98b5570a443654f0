"""`task.protect`: files that no candidate may change. They are told apart by content, through any link."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from nightloop.runs.code.names import TOOL_FILES, expand_pattern
from nightloop.system.change_time import change_time_ns


class Seal(NamedTuple):
    """The hash of a protected file, with the stamp that the file had when it was hashed."""

    digest: str
    stamp: str
    """While this is unchanged, so is the file, and a large one need not be read again."""


Seals = Mapping[str, Seal]
"""The seals of some files, by name."""


def stamp_of(path: Path) -> str | None:
    """Return a text that changes whenever the file does, or None if there is no such file.

    It includes the change time, which a program cannot set as it can the modification time.
    """
    try:
        status = path.stat()
        return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {change_time_ns(path, status)}"
    except OSError:
        return None


def files_under(folder: Path, pattern: str, storage: Path) -> Iterator[str]:
    """Yield the names of the files that a pattern matches from `folder`, or that lie in a folder that it matches.

    Links are followed. Tool files, and what is in nightloop's `storage`, are left out.
    """
    # Each name goes with the real folders that lead to it, so that a circle of links is noticed.
    pending = [(Path(match), frozenset[Path]()) for match in expand_pattern(pattern, folder)]
    while pending:
        name, ancestors = pending.pop()
        real = (folder / name).resolve()
        if TOOL_FILES.intersection(name.parts) or real.is_relative_to(storage) or real in ancestors:
            continue
        if real.is_dir():
            pending += [(name / inner.name, ancestors | {real}) for inner in real.iterdir()]
        elif real.is_file():
            yield name.as_posix()


def seal(paths: Mapping[str, Path], known: Seals) -> dict[str, Seal]:
    """Return the seals of some files, by name. A known seal is reused if it still holds. A missing file gets none."""
    seals = {}
    for name, path in paths.items():
        if name in known and known[name].stamp == stamp_of(path):
            seals[name] = known[name]
        elif path.is_file():
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
                seals[name] = Seal(digest=digest, stamp=stamp_of(path) or "")
    return seals


def describe_change(before: Seals, now: Seals) -> str | None:
    """Return a clause that says how the protected files differ, or None if they have the same content."""
    changed = changed_names(before, now)
    if not changed:
        return None
    first = min(changed)
    if first not in before:
        verb = "added"
    elif first not in now:
        verb = "removed"
    else:
        verb = "changed"
    description = f"the protected file {first} was {verb}"
    if len(changed) > 1:
        description += f", and {len(changed) - 1} more differ"
    return description


def changed_names(before: Seals, now: Seals) -> list[str]:
    """Return the names of the files that were changed, added or removed."""
    return [name for name in before.keys() | now.keys() if digest_in(before, name) != digest_in(now, name)]


def digest_in(seals: Seals, name: str) -> str | None:
    return seals[name].digest if name in seals else None
