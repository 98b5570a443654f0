"""Every Python process of the campaign loads this, and then lives by the calendar in the file $CLOCK_OFFSET."""

import datetime
import os
import sys
import time
from pathlib import Path

_real = time.time_ns


def _shifted() -> int:
    return _real() + 10**9 * int(Path(os.environ["CLOCK_OFFSET"]).read_text())


class _Shifted(datetime.datetime):
    @classmethod
    def now(cls, tz: datetime.tzinfo | None = None) -> datetime.datetime:
        return cls.fromtimestamp(time.time(), tz)


time.time, time.time_ns = lambda: _shifted() / 1e9, _shifted
if "service" in sys.orig_argv:  # for its scheduler. Elsewhere C libraries insist on the real class
    datetime.datetime = _Shifted
