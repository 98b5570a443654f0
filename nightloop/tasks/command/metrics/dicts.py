"""JSON objects and Python dicts, on one line or many. They are scanned, as `tensor(0.25)` or `nan` would not parse."""

import json
import re
from collections.abc import Generator, Iterator
from contextlib import suppress

from nightloop.tasks.command.metrics.lines import LONGEST_LINE, Line
from nightloop.tasks.command.metrics.readings import NO_NUMBER, Certainty, Reading, Report, distinct, read_value
from nightloop.tasks.command.metrics.words import GROUP, STEP, Context

DEEPEST = 32
"""A key below so many others is not looked at."""

_STRING = r""""(?:[^"\\\n]++|\\.)*+"?|'(?:[^'\\\n]++|\\.)*+'?"""
_STRINGS = re.compile(_STRING)
_TOKEN = re.compile(rf"[{{}}]|(?P<text>{_STRING}|\b[0-9]++(?=:))(?P<colon>\s*+:\s*+)?")
_GROUP_KEY = re.compile(rf"""["']{GROUP.pattern}["'] ?:""")
_SIGNS_OF_FAILURE = {
    "error": re.compile(rf"""[Tt]rue|["'](?!["']|[-+.0-9]+["' %]|{NO_NUMBER}["']|(?i:ok|no|false)["'])"""),
    "status": re.compile(r"""(?i)["'](?:fail|failed|failure|error|crashed)["']"""),
    "success": re.compile(r"[Ff]alse"),
}
"""The keys by which an evaluator says that its number is a stand-in, and the values that say so."""
_SIGNS_OF_FAILURE["exception"] = _SIGNS_OF_FAILURE["traceback"] = _SIGNS_OF_FAILURE["error"]
_CONTINUES = tuple(" \t\"'{}[]")

Path = tuple[str, ...]


class DictJoiner:
    """Makes one line of a dict, or a list of dicts, that is printed over many."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._length = 0
        self._open_brackets = 0
        self._was_cut = False

    def feed(self, line: str, is_rest: bool) -> Iterator[Line]:
        if self._open_brackets and not (is_rest or line.startswith(_CONTINUES)):
            yield from self.finish()
        counted = line
        if not self._open_brackets:
            if not _may_begin_a_dict(line):
                yield line, is_rest
                return
            self._was_cut = is_rest
            counted = line[max(0, line.find("{") - 1) :]  # an apostrophe in the words before it opens no string
        self._lines.append(line)
        self._length += len(line)
        self._open_brackets += _brackets_left_open(counted)
        if self._open_brackets <= 0:
            yield from self.finish()
        elif self._length > LONGEST_LINE:
            yield self._take()
            self._was_cut = True

    def finish(self) -> Iterator[Line]:
        if self._lines:
            yield self._take()
        self._open_brackets = 0

    def _take(self) -> Line:
        text = "\n".join(self._lines)
        self._lines = []
        self._length = 0
        return text, self._was_cut


class Dicts:
    """Finds a name among the keys of a line's dicts. A name with `.` or `/` may also be a path of keys."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._path = "." + name.replace("/", ".")
        self._last_key = self._path.rpartition(".")[2]
        self._context = Context(name)

    def read(self, line: str) -> tuple[Report | None, str]:
        """What the dicts say of the metric, and the text that is left for other formats."""
        if "{" not in line or not (self._last_key in line or "\\u" in line):
            return None, line
        scan = _Scan(line)
        found: dict[tuple[int, Path], Reading] = {}
        history = []
        is_breakdown = bool(_GROUP_KEY.search(line)) and not STEP.search(line)
        for key, start in scan.walk():
            if not self._is_the_name(key, scan.parents):
                continue
            path = (*scan.parents, key)
            reading = read_value(line, start, label=".".join(path))
            place = (start if is_breakdown else scan.dicts_seen, path)
            if place in found:  # in a list of records, the last one counts
                history.append(found[place].value)
            found[place] = reading
        if not found:
            return None, line
        report = self._outermost(found)
        report.history = [value for value in history if value is not None]
        report.error = scan.error
        return report, " ".join(scan.outside)

    def _is_the_name(self, key: str, parents: list[str]) -> bool:
        if not key or not self._name.endswith(key) or len(parents) > DEEPEST:
            return False
        return ".".join(["", *parents, key]).replace("/", ".").endswith(self._path)

    def _outermost(self, found: dict[tuple[int, Path], Reading]) -> Report:
        least_depth = min(len(path) for _, path in found)
        direct: list[Reading] = []
        aside: list[Reading] = []
        for (_, path), reading in found.items():
            if len(path) == least_depth:
                # The name itself may be a path, and then its own keys are no aside.
                above = reading.label[: -len(self._name)].replace(".", " ")
                kind = aside if self._context.is_aside(above) else direct
                kind.append(reading)
        if direct:
            return Report(distinct(direct))
        return Report(distinct(aside), Certainty.ASIDE)


class _Scan:
    """One walk through the dicts of a line. Its attributes describe the place of the key that it last gave."""

    def __init__(self, line: str) -> None:
        self._line = line
        self.parents: list[str] = []
        self.dicts_seen = 0
        """The dicts of one list count as one."""
        self.outside: list[str] = []
        self.error: str | None = None

    def walk(self) -> Iterator[tuple[str, int]]:
        """Each key, and where its value begins."""
        end = 0
        while (start := self._line.find("{", end)) >= 0:
            gap = self._line[end:start]
            if gap.strip() == ",":
                self.error = None  # it was an earlier record's
            else:
                self.dicts_seen += 1
                self.outside.append(gap)
            end = yield from self._keys_of_dict(start)
        self.outside.append(self._line[end:])

    def _keys_of_dict(self, start: int) -> Generator[tuple[str, int], None, int]:
        """Returns where the dict ends."""
        key = ""
        for token in _TOKEN.finditer(self._line, start + 1):
            if token[0] == "{":
                self.parents.append(key)
            elif token[0] == "}":
                if not self.parents:
                    return token.end()
                key = self.parents.pop()  # a list under that key may hold another dict
            elif token["colon"]:
                key = _unquoted(token["text"])
                failure = _SIGNS_OF_FAILURE.get(key)
                if failure and not self.parents and failure.match(self._line, token.end()):
                    self.error = key
                yield key, token.end()
        return len(self._line)


def numbered_keys(line: str) -> tuple[list[str], str]:
    """The path of each key in the line's dicts that has a number, joined by dots, and the text outside the dicts."""
    if "{" not in line:
        return [], line
    scan = _Scan(line)
    paths = [
        ".".join([*scan.parents, key])
        for key, start in scan.walk()
        if len(scan.parents) <= DEEPEST and read_value(line, start).value is not None
    ]
    return paths, " ".join(scan.outside)


def _may_begin_a_dict(line: str) -> bool:
    return line == "[" or ("{" in line and line.rstrip().endswith(("{", "[", ",")))


def _brackets_left_open(line: str) -> int:
    signs = _STRINGS.sub("", line)
    return signs.count("{") + signs.count("[") - signs.count("}") - signs.count("]")


def _unquoted(text: str) -> str:
    if "\\" in text:
        with suppress(ValueError):
            return json.loads(text)
    return text.strip("\"'")
