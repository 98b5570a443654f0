"""The record of how the user's program uses files, which a search learns once and all its trials share."""

import json
import logging
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from nightloop.system.files import replacing

_log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class FileUsage:
    """What a search has learned about its program's files, by shape. The field names are the keys of a stored file."""

    outputs: set[str] = field(default_factory=set)
    """The program writes these or would resume from them, and has scored without them."""
    byproducts: set[str] = field(default_factory=set)
    """These are the logs and plots that it writes."""
    unwritten: set[str] = field(default_factory=set)
    """These look like checkpoints, but it writes none like them."""
    needed: set[str] = field(default_factory=set)
    """It writes these, but fails without them."""

    @classmethod
    def read(cls, record: Path) -> "FileUsage":
        """Read the record. If it is missing or damaged, nothing is known yet."""
        try:
            stored = json.loads(record.read_bytes())
        except FileNotFoundError:
            return cls()
        except ValueError as error:
            _log.debug("%s is damaged, so what it held will be found out again: %s", record, error)
            return cls()
        return cls(**{usage: set(shapes) for usage, shapes in stored.items()})

    def add_to(self, record: Path) -> None:
        """Add what this knows to the record, which other trials may be adding to at the same time."""
        if FileUsage.read(record) == self:  # as after nearly every trial, which is spared the lock
            return
        record.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(record.with_suffix(".lock")):
            before = vars(FileUsage.read(record))
            merged = {usage: shapes | before[usage] for usage, shapes in vars(self).items()}
            if merged == before:
                return
            stored = {usage: sorted(shapes) for usage, shapes in merged.items()}
            with replacing(record) as draft:
                draft.write_text(json.dumps(stored, indent=1))
