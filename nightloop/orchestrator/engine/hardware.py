"""Chooses the kind of hardware that trains under a time budget, where a faster machine would get a better score."""

import time
from collections import Counter
from collections.abc import Sequence

from nightloop.orchestrator.workers.protocol import Worker
from nightloop.runs.ledger.recorder import Recorder

STARTUP_SECONDS = 60
"""For so long the choice waits for a worker that has yet to say what it runs on."""


def comparable_workers(workers: Sequence[Worker], recorder: Recorder) -> list[Worker]:
    """The workers on the search's hardware. If there is none, the search moves to the commonest kind."""
    new_key = _hardware_to_move_to(workers, recorder.history.hardware_key)
    if new_key:
        recorder.change_hardware(new_key)
    present_key = recorder.history.hardware_key
    return [worker for worker in workers if worker.hardware_key and worker.hardware_key == present_key]


def _hardware_to_move_to(workers: Sequence[Worker], present_key: str | None) -> str | None:
    counts = Counter(worker.hardware_key for worker in workers if worker.hardware_key)
    if not counts or present_key in counts:
        return None
    [(commonest, count)] = counts.most_common(1)
    starting = [worker for worker in workers if is_starting(worker)]
    if present_key and starting:
        return None  # any of them may have the search's hardware
    if len(starting) > count:
        return None  # they may outnumber this kind
    return commonest


def is_starting(worker: Worker) -> bool:
    """Whether a worker has yet to say what it runs on, and may still be expected to."""
    return not worker.hardware_key and time.monotonic() - worker.created < STARTUP_SECONDS
