"""Writing the answers down as they come. Each record names its lesson, so a second run asks only for the rest."""

import json
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from nightloop.errors import InputError, NightloopError
from nightloop.llm.errors import NoAnswerError
from nightloop.teacher.client import Teacher
from nightloop.teacher.lessons import Lesson

Result = dict[str, Any] | NightloopError
FAILURES_IN_A_ROW = 10
_START = b'{"task": '
"""How every record begins."""


@dataclass
class Tally:
    """What one run of the teacher came to."""

    had: int
    """How many of the lessons were in the file already."""
    written: int = 0
    failures: list[str] = field(default_factory=list)
    stopped: NightloopError | None = None
    """The error that ended the run early, if one did."""


def write_corpus(
    teacher: Teacher, lessons: Sequence[Lesson], path: Path, workers: int, report: Callable[[str], None]
) -> Tally:
    """Asks for the lessons that the file lacks, and appends their records to it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(path.with_name(f".{path.name}.lock"), timeout=0), path.open("a+b") as file:
            done = _lessons_in(file, path)
            wanted = [lesson for lesson in lessons if lesson.id not in done]
            tally = Tally(had=len(lessons) - len(wanted))
            for _ in _write_results(_results(teacher, wanted, workers), file, tally):
                if tally.stopped:
                    teacher.stopping.set()  # answers that are on their way are paid for, and still written
                report(f"{tally.had + tally.written} of {len(lessons)} records, {teacher.requests} requests")
            return tally
    except Timeout:
        raise NightloopError(f"Another teacher is writing to {path}.") from None


def _write_results(results: Iterator[Result], file: IO[bytes], tally: Tally) -> Iterator[None]:
    """Writes each record and counts each error, and yields after either."""
    failures_in_a_row = 0
    for result in results:
        if isinstance(result, dict):
            file.write(json.dumps(result, ensure_ascii=False).encode() + b"\n")
            file.flush()
            tally.written += 1
            failures_in_a_row = 0
        elif isinstance(result, NoAnswerError):
            tally.failures.append(str(result))
            failures_in_a_row += 1
            if failures_in_a_row == FAILURES_IN_A_ROW:
                tally.stopped = NightloopError(f"{FAILURES_IN_A_ROW} lessons in a row failed. The last: {result}.")
        elif not tally.stopped:
            tally.stopped = result
        yield


def _results(teacher: Teacher, lessons: Sequence[Lesson], workers: int) -> Iterator[Result]:
    """Records and errors, as they come. The threads are daemons, so that Ctrl-C need not wait for a slow answer."""
    waiting = list(reversed(lessons))
    results = queue.SimpleQueue[Any]()  # each thread ends its own with a None

    def work() -> None:
        try:
            while not teacher.stopping.is_set():
                try:
                    lesson = waiting.pop()
                except IndexError:
                    return
                try:
                    results.put(lesson.record(teacher.ask(lesson.prompt, lesson.seed)))
                except NightloopError as error:
                    results.put(error)
                    if not isinstance(error, NoAnswerError):
                        return
        finally:
            results.put(None)

    for _ in range(workers):
        threading.Thread(target=work, daemon=True).start()
    for _ in range(workers):
        yield from iter(results.get, None)


def _lessons_in(file: IO[bytes], path: Path) -> set[str]:
    """The ids of the lessons that the file has. It is left ready for the next record.

    A last line that a kill cut short is dropped. Anything else that is not ours is left alone, and refused.
    """
    done = set()
    line = b"\n"
    file.seek(0)
    for number, line in enumerate(file, 1):
        if not line.strip():
            continue
        try:
            done.add(json.loads(line)["task"])
        except (ValueError, LookupError, TypeError):
            is_cut_short = not line.endswith(b"\n") and _START.startswith(line[: len(_START)])
            if not is_cut_short:
                raise InputError(
                    f"{path}:{number} is no record of the teacher's. Name another file with --out."
                ) from None
            file.truncate(file.tell() - len(line))
            return done
    if not line.endswith(b"\n"):
        file.write(b"\n")
    return done
