"""Why a trial really failed. An exit status says little, so the cause is read from what the program printed."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from nightloop.runs.capped_log import as_shown
from nightloop.runs.ledger.records import Trial
from nightloop.runs.secrets import Mask
from nightloop.text import one_line

OUT_OF_MEMORY = "out of memory"
KILLED = "killed by SIGKILL, as the kernel does when memory runs out"
LINES_READ = 300
"""How far from the end of the output a cause is looked for."""
LONGEST_DETAIL = 300
LINES_OF_PROGRESS = 3
"""After an exception, so many lines that differ only in their numbers show that the program went on."""
PARTING_LINES = 5
"""A complaint that is no exception has to be among so many of the last lines."""

_EXIT = re.compile(r"exit status \d+(?: \((?P<signal>SIG\w+)\))?")
_NO_SCORE = ("there is no `", "it wrote no ", "task.pattern matches no line")
_OUR_CAUSES = re.compile(
    r"diverged|timed out|too large|foul play|out of memory|starved of CPU|the machine (?:was paused|slept)"
)
"""Our own reasons that begin with their cause, and go on to details."""
_ATTEMPTS = re.compile(r" \(\d+ attempts\)$")

_SPEAKER = re.compile(r"^(?:\[(?:rank|default)\d+\]: ?|\([\w. ]*pid=\d+[^)]*\) )")
"""What torchrun and Ray put before the lines of each process."""
_LAUNCHER = re.compile(r"  +(?:File|time|rank|exitcode|host)\b|\[\d+\]:$|\[?[WEI]\d{3,4} ")
"""The lines of a traceback, and those with which torchrun sums up its processes."""
_TRACEBACK = "Traceback (most recent call last):"
_EXCEPTION = re.compile(r"(?:\w+\.)*(?:[A-Z]\w*)?(?:Error|Exception)(?::|$)")
_ASIDE = ("Exception ignored", "Exception in thread")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_MESSENGER = re.compile(r"[\w.]*(?:ChildFailedError|CalledProcessError|ProcessRaisedException|ProcessExitedException)")
"""Exceptions that only report the failure of another process, whose own is printed before them."""
_NO_MEMORY = re.compile(
    r"(?<![a-z])out.?of.?(?:\w+ )?memory|MemoryError|bad_alloc|can(?:not|'t) allocate (?:memory|vector)"
    r"|unable to allocate|not enough memory|ALLOC_FAILED|OOM when allocating|oom.kill"
    r"|memory allocation of \d+ bytes failed",
    re.IGNORECASE,
)
_KILLED = re.compile(r"SIGKILL|killed by signal: Killed|^Killed$|: line \d+: +\d+ Killed")
_PATH = re.compile(r"(?<![^\s'\"(=])[^\s'\"(=]*[/\\][^\s'\",)]+")
_NUMBER = r"(?:\b0x[0-9a-f]+|\b[0-9a-f]{8,}\b|-?\d+(?:[.,]\d+)*(?:e[-+]?\d+)?|-?\b(?:nan|inf)\b)"
_NUMBERS = re.compile(rf"{_NUMBER}(?:(?:, ?|x){_NUMBER})*(?:,(?=\)))?(?: ?(?:[KMGT]i?B|bytes)\b)?")


@dataclass(frozen=True, kw_only=True)
class Cause:
    """Why one trial has no score that counts."""

    kind: str
    """The same words for all trials that failed in this way."""
    detail: str
    """What happened to this one, on one line."""


@dataclass(frozen=True, kw_only=True)
class Failure:
    """The trials that got no sound score for one cause."""

    cause: str
    at_fault: bool
    """Whether that was the candidates' fault. Otherwise it was the machine's."""
    trials: list[Trial]
    detail: str
    """Of the latest."""


def failures(
    trials: Iterable[Trial], log_of: Callable[[int], Path] | None = None, mask: Mask | None = None
) -> list[Failure]:
    """Group the failed and the starved trials by their cause. The commonest comes first."""
    groups: dict[tuple[str, bool], list[Trial]] = defaultdict(list)
    details: dict[int, str] = {}
    for trial in filter(has_a_cause, trials):
        cause = cause_of(trial, log_of(trial.id) if log_of else None, mask)
        groups[cause.kind, trial.at_fault].append(trial)
        details[trial.id] = cause.detail
    found = [
        Failure(cause=kind, at_fault=at_fault, trials=group, detail=details[group[-1].id])
        for (kind, at_fault), group in groups.items()
    ]
    return sorted(found, key=lambda failure: -len(failure.trials))


def has_a_cause(trial: Trial) -> bool:
    """Whether a trial failed, or was rejected or starved."""
    return trial.state.finished and not (trial.sound or trial.pruned)


def cause_of(trial: Trial, log: Path | None = None, mask: Mask | None = None) -> Cause:
    """Read the cause from a trial's reason and its log. The reason has only the log's last lines, and those cut.

    They are masked first, since the mask would not know a secret that has been cut or has had its digits replaced.
    """
    mask = mask or Mask()
    first_line, _, last_lines = mask(trial.reason or "unknown").partition("\n")
    exited = _EXIT.match(first_line)
    if not (exited or first_line.startswith(_NO_SCORE)):
        return Cause(kind=_kind_of(_ATTEMPTS.sub("", first_line)), detail=first_line)

    signal = exited["signal"] if exited else None
    if log and log.is_file():
        complaint = complaint_in(mask(log.read_bytes().decode("utf-8", "replace")), was_killed=bool(signal))
    else:
        quoted = first_line.partition(": ")[2] if exited else ""
        complaint = complaint_in(quoted, was_killed=bool(signal)) or complaint_in(last_lines, was_killed=bool(signal))
    if complaint:
        detail = first_line
        if complaint not in first_line:
            detail = f"{exited[0] if exited else 'no score'}: {complaint}"
        return Cause(kind=_kind_of(complaint), detail=detail)
    if signal:
        return Cause(kind=KILLED if signal == "SIGKILL" else f"killed by {signal}", detail=first_line)
    if exited:
        return Cause(kind=exited[0] + _without_particulars(first_line[exited.end() :]), detail=first_line)
    return Cause(kind=_without_particulars(first_line), detail=first_line)


def complaint_in(output: str, was_killed: bool = False) -> str | None:
    """The line that says why a program ended, if it has one. No exception is why a signal ended it."""
    lines = [_SPEAKER.sub("", line)[: 2 * LONGEST_DETAIL] for line in as_shown(output, LINES_READ)]
    exception = _fatal_exception(lines)
    if exception and (not was_killed or _NO_MEMORY.search(exception)):
        return one_line(exception, LONGEST_DETAIL)
    for line in reversed(lines[-PARTING_LINES:]):
        if _NO_MEMORY.search(line):
            return one_line(line, LONGEST_DETAIL)
    return None


def _fatal_exception(lines: Sequence[str]) -> str | None:
    """The last exception, unless the program outlived it. If it arose from a lack of memory, that is given instead."""
    places = _places_of_exceptions(lines)
    if not places or _shows_progress(lines[places[-1] + 1 :]):
        return None
    while len(places) > 1 and _MESSENGER.match(lines[places[-1]]):
        if _shows_progress(lines[places[-2] + 1 : places[-1]]):
            break
        places.pop()

    *earlier, last = places
    later = last
    for place in reversed(earlier):
        if not any(line.startswith(_CHAINED) for line in lines[place:later]):
            break
        if _NO_MEMORY.search(lines[place]):
            return lines[place]
        later = place
    return lines[last]


def _places_of_exceptions(lines: Sequence[str]) -> list[int]:
    """The lines that name an exception, but for those that Python prints on the side, as it does at its exit."""
    places = []
    in_traceback = False
    is_aside = False
    for place, line in enumerate(lines):
        if line.startswith(_ASIDE):
            is_aside = True
        elif line.endswith(_TRACEBACK):
            in_traceback = True
        elif _EXCEPTION.match(line) or (in_traceback and re.match(r"[\w.]+(?::|$)", line)):
            if not is_aside:
                places.append(place)
            in_traceback = False
            is_aside = False
    return places


def _shows_progress(lines: Sequence[str]) -> bool:
    """Whether the lines are those of a training that goes on."""
    own_lines = {line for line in lines if not _LAUNCHER.match(line)}
    forms = Counter(_NUMBERS.sub("N", line) for line in own_lines)
    return max(forms.values(), default=0) >= LINES_OF_PROGRESS


def _kind_of(complaint: str) -> str:
    if ours := _OUR_CAUSES.match(complaint):
        return ours[0]
    if _NO_MEMORY.search(complaint):
        return OUT_OF_MEMORY
    if _KILLED.search(complaint):
        return KILLED
    return _without_particulars(complaint)


def _without_particulars(text: str) -> str:
    """The text with its paths and numbers replaced, since they differ between failures that have one cause."""
    return _NUMBERS.sub("N", _PATH.sub("PATH", text[: 2 * LONGEST_DETAIL]))
