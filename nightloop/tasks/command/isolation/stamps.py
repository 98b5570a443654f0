"""Stamps of all that is in a folder, by which a view that stays open tells what one trial has changed."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from nightloop.runs.code.names import TOOL_FILES, is_environment
from nightloop.system.links import is_junction

FOLDER = "folder"
WHITEOUT = "whiteout"


def stamps_under(folder: Path) -> dict[Path, str]:
    """Return the stamp of each entry in a folder and below it, less environments and tool files."""
    stamps = {}
    with suppress(OSError), os.scandir(folder) as entries:  # it may be closed to us
        for entry in entries:
            if entry.name in TOOL_FILES:
                continue
            path = Path(entry.path)
            stamps[path] = _stamp(entry.stat(follow_symlinks=False))
            if stamps[path] == FOLDER and not is_environment(entry.path) and not is_junction(path):
                stamps |= stamps_under(path)
    return stamps


def _stamp(status: os.stat_result) -> str:
    if stat.S_ISDIR(status.st_mode):
        return FOLDER
    if stat.S_ISCHR(status.st_mode):
        return WHITEOUT
    return f"{status.st_mode} {status.st_size} {status.st_mtime_ns}"
