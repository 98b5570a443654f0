"""The numbers that a program reports beside its score. Each is read by the score's rules, and left out if in doubt."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial

from nightloop.config.constraints import LONGEST_METRIC_NAME, MOST_METRICS
from nightloop.runs.secrets import MASK, Mask
from nightloop.tasks.command.metrics.digest import Digest, KeptLine
from nightloop.tasks.command.metrics.messages import Messages
from nightloop.tasks.command.metrics.names import names_in_line, names_in_tables
from nightloop.tasks.command.metrics.readings import MetricError
from nightloop.tasks.command.metrics.streams import Printed
from nightloop.tasks.command.metrics.units import converted, has_a_unit, with_units_in_names, without_unit

MOST_NAMES_TRIED = 2 * MOST_METRICS
MOST_CHARACTERS_READ = 2**22
"""Over all names, since each reads its lines anew."""
_FLAG_IN_A_DICT = re.compile(r"""["']: (?:True|False|None|true|false|null)\b""")
_COUNTER = re.compile(r"(?i)(?:global[ _])?(?:epoch|step|iter|iteration|round|batch|fold|class|seed)|v_num")


class OtherMetrics:
    """Takes a program's streams, or a file, in pieces of any size and in bounded memory.

    The names in `required` are looked for in all of the output, as the score is. The rest are found in its digest.
    """

    def __init__(self, score_name: str, required: Iterable[str], mask: Mask, parameters: Iterable[str] = ()) -> None:
        self._score_name = score_name
        self._mask = mask
        self._parameters = set(map(plain_name, parameters))
        self._digest = Digest()
        self._required = {name: _reader_of(name) for name in required if name != score_name}
        self.feed_output = partial(self._feed, is_error=False)
        self.feed_errors = partial(self._feed, is_error=True)

    def read(self) -> dict[str, float]:
        """Each name's last value, the latest first. The streams have to have ended."""
        metrics = self._found_in_digest()
        for name, reader in self._required.items():
            if name in metrics:
                continue
            in_its_unit = converted(name, metrics)
            if in_its_unit is not None:
                metrics[name] = in_its_unit
            elif not has_a_unit(name, metrics):  # a bound without a unit must not take `1.2 s` for 1.2
                metrics |= self._last_value(name, reader)
        return metrics

    def _feed(self, piece: bytes, is_error: bool) -> None:
        self._digest.feed(piece, is_error)
        for reader in self._required.values():
            (reader.errors if is_error else reader.output).feed(piece)

    def _found_in_digest(self) -> dict[str, float]:
        as_printed = self._digest.lines()
        lines = [line._replace(text=with_units_in_names(self._mask(line.text))) for line in as_printed]
        names_by_line = [names_in_line(line.text, self._score_name) for line in lines]
        reported = [
            [] if self._lists_settings(line.text, names) else names
            for line, names in zip(lines, names_by_line, strict=True)
        ]
        in_lines = _in_their_latest_units(reported, as_printed)
        in_tables = dict.fromkeys(names_in_tables([line.text for line in lines]))
        names = list(filter(self._is_a_metric, dict.fromkeys([*in_tables, *in_lines])))

        metrics: dict[str, float] = {}
        characters_read = 0
        for name in names[:MOST_NAMES_TRIED]:
            its_lines = [
                line
                for line, others in zip(lines, names_by_line, strict=True)
                if _may_give(name, line.text, others, is_in_a_table=name in in_tables)
            ]
            characters_read += sum(len(line.text) for line in its_lines)
            if characters_read > MOST_CHARACTERS_READ:
                break
            metrics |= self._last_value(name, _reader_of(name, its_lines))
        return metrics

    def _lists_settings(self, line: str, names: Sequence[str]) -> bool:
        """Whether it is the like of `print(vars(args))`: a dict with a parameter and some flags, but no score."""
        has_a_parameter = not self._parameters.isdisjoint(map(plain_name, names))
        return has_a_parameter and self._score_name not in line and bool(_FLAG_IN_A_DICT.search(line))

    def _is_a_metric(self, name: str) -> bool:
        is_fit_to_show = 0 < len(name) <= LONGEST_METRIC_NAME and name.isprintable() and MASK not in name
        return is_fit_to_show and name != self._score_name and not _COUNTER.fullmatch(name)

    def _last_value(self, name: str, reader: Printed) -> dict[str, float]:
        with suppress(MetricError):
            return {name: reader.score(Messages(name, pattern=None, mask=self._mask), sample="").value}
        return {}


def plain_name(name: str) -> str:
    """A parameter's name as a program may echo it: `model.n-embd` as `n_embd`."""
    return name.rpartition(".")[2].replace("-", "_")


def _in_their_latest_units(names_by_line: Sequence[Sequence[str]], as_printed: Sequence[KeptLine]) -> list[str]:
    """The names, the latest first. After `time 900ms` and then `time 1.2s`, there is only `time_s`."""
    by_printed_name: dict[str, str] = {}
    for names, line in zip(reversed(names_by_line), reversed(as_printed), strict=True):
        for name in names:
            is_as_printed = name.rpartition(".")[2] in line.text
            by_printed_name.setdefault(name if is_as_printed else without_unit(name), name)
    return list(by_printed_name.values())


def _may_give(name: str, line: str, names_in_it: Sequence[str], is_in_a_table: bool) -> bool:
    """Whether a line may give the name's value. One that has `val loss` does not give that of `loss`."""
    if name in names_in_it:
        return True
    if name.rpartition(".")[2] not in line:
        return is_in_a_table
    return not any(other.endswith((f" {name}", f".{name}")) for other in names_in_it)


def _reader_of(name: str, lines: Sequence[KeptLine] = ()) -> Printed:
    """A reader of one name, which has read these lines to their end if there are any."""
    reader = Printed(name, pattern=None, maximize=False)
    for line in lines:
        (reader.errors if line.is_error else reader.output).feed(f"{line.text}\n".encode())
    if lines:
        reader.output.feed(b"")
        reader.errors.feed(b"")
    return reader
