"""The artifacts of a program's own run, as they are copied from the trial's outputs."""

from contextlib import suppress
from pathlib import Path

from nightloop.runs.mirror.names import as_text
from nightloop.runs.secrets import LARGEST_SECRET_FILE, Mask, is_secret_file

LARGEST_FILE = 2**24
MOST_BYTES = 2**26
MOST_FILES = 1000
"""The last two are of one run. What is beyond these limits stays among the trial's outputs."""


def read_artifacts(folder: Path, mask: Mask) -> dict[str, bytes]:
    """The files within the limits, by their names and without secrets, since a copy may go to a shared server."""
    files: dict[str, bytes] = {}
    room = MOST_BYTES
    for path in sorted(folder.rglob("*")):
        if len(files) == MOST_FILES:
            break
        name = path.relative_to(folder).as_posix()
        with suppress(OSError):  # the engine is cutting the trial's outputs down
            if path.is_symlink() or not path.is_file() or is_secret_file(name, str(path)):
                continue
            if path.stat().st_size <= min(LARGEST_FILE, room):
                content = path.read_bytes()
                files[as_text(name)] = _masked(content, mask)
                room -= len(content)
    return files


def _masked(content: bytes, mask: Mask) -> bytes:
    """A small text may be a configuration, in which a secret is known by its name. Only text is changed."""
    try:
        text = content.decode()
    except UnicodeDecodeError:
        return content
    masked = mask.code(text) if len(content) <= LARGEST_SECRET_FILE else mask(text)
    return masked.encode()
