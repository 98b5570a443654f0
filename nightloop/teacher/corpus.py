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
from nightloop.teacher.client import NoAnswerError, Teacher
from nightloop.teacher.lessons import Lesson

FAILURES_IN_A_ROW = 10
_START = b'{"task": '


@dataclass
class Tally:
    had: int
    written: int = 0
    failures: list[str] = field(default_factory=list)
    stopped: NightloopError | None = None


def write_corpus(
    teacher: Teacher, lessons: Sequence[Lesson], path: Path, workers: int, report: Callable[[str], None]
) -> Tally:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(path.with_name(f".{path.name}.lock"), timeout=0), path.open("a+b") as file:
            done = _lessons_in(file, path)
            wanted = [lesson for lesson in lessons if lesson.id not in done]
            tally, in_a_row = Tally(had=len(lessons) - len(wanted)), 0
            for result in _results(teacher, wanted, workers):
                if isinstance(result, dict):
                    file.write(json.dumps(result, ensure_ascii=False).encode() + b"\n")
                    file.flush()
                    tally.written, in_a_row = tally.written + 1, 0
                elif isinstance(result, NoAnswerError):
                    tally.failures.append(str(result))
                    if (in_a_row := in_a_row + 1) == FAILURES_IN_A_ROW:
                        tally.stopped = NightloopError(f"{in_a_row} lessons in a row failed. The last: {result}.")
                elif not tally.stopped:
                    tally.stopped = result
                if tally.stopped:
                    teacher.stopping.set()  # answers that are on their way are paid for, and still written
                report(f"{tally.had + tally.written} of {len(lessons)} records, {teacher.requests} requests")
            return tally
    except Timeout:
        raise NightloopError(f"Another teacher is writing to {path}.") from None


def _results(teacher: Teacher, lessons: Sequence[Lesson], workers: int) -> Iterator[dict[str, Any] | NightloopError]:
    """Records and errors, as they come. The threads are daemons, so that Ctrl-C need not wait for a slow answer."""
    waiting, results = list(reversed(lessons)), queue.SimpleQueue[Any]()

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
    """A last line that a kill cut short is dropped. Anything else that is not ours is left alone, and refused."""
    done, line = set[str](), b"\n"
    file.seek(0)
    for number, line in enumerate(file, 1):
        try:
            done |= {json.loads(line)["task"]} if line.strip() else set()
        except (ValueError, LookupError, TypeError):
            if line.endswith(b"\n") or not _START.startswith(line[: len(_START)]):
                raise InputError(
                    f"{path}:{number} is no record of the teacher's. Name another file with --out."
                ) from None
            file.truncate(file.tell() - len(line))
            return done
    file.write(b"" if line.endswith(b"\n") else b"\n")
    return done
