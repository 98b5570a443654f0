"""Reading a command's code for what it does with seeds.

Scores cannot tell this. A script that ignores its seed may still jitter, and its reruns then look like new seeds.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nightloop.config.kinds.command import ProjectSection
from nightloop.config.loop_yaml import Config
from nightloop.config.wandb.layout import placed_names
from nightloop.runs.code.store import Code, Store
from nightloop.runs.ledger.records import SeedUse
from nightloop.runs.secrets import Mask
from nightloop.tasks.command.sources import sources_in_use

VARIABLE = "NIGHTLOOP_SEED"
LONGEST_LINE = 400
"""A longer one is data."""
SHOWN_CHARACTERS = 100

_FUNCTION = r"\b(?:\w*seed(?:_all|_everything)?!?|Random|RandomState|default_rng|PRNGKey|random\.key|srand)"
_CALL = re.compile(rf"(?<!def ){_FUNCTION}\((?P<value>[^()]*)", re.IGNORECASE)
_NAMED = re.compile(
    r"""(?:\b\w*seed|\brandom_state)["']?\]?\s*(?::\s*int\s*)?(?:=|:|<-)\s*(?P<value>[^,)}=]+)
    | --[\w-]*seed(?:[= ]|["'].*?default=)(?P<option>\d+)""",
    re.IGNORECASE | re.VERBOSE,
)
_ASSIGNMENT = re.compile(r"\s*(?P<name>\w+)\s*(?::[^=]*)?[-+]?=(?!=)")
_CONSTANT = re.compile(r"^\s*(?P<name>\w+)\s*(?::\s*int\s*)?=\s*(?P<value>\d[\d_]*)\s*$")
_LEADING_NUMBER = re.compile(r"""\s*(?:\w+\s*=\s*)?["']?(?P<number>0x[\da-f]+|\d[\d_]*)(?![.\w])""", re.IGNORECASE)
_OFFSET = re.compile(r"[-+*^]\s*(\d+)\b")
_VARIABLE_NAME = re.compile(r"""(?<![\w.])[^\W\d]\w*\b(?!["']|\s*=)""")


@dataclass(frozen=True)
class FixedSeed:
    """A seed that is written into the code."""

    value: str
    file: str
    line: int
    text: str
    overridable: bool
    """Whether it is only given a name, as a default is, and not handed straight to a generator."""

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}: {self.text}"


@dataclass(frozen=True)
class Reading:
    """All that some code does with seeds."""

    offered: bool
    """Whether the command passes the trial's seed."""
    reads_variable: bool
    fixed: Sequence[FixedSeed]
    computed: int
    """How many seeds are not written out, and so may be the trial's."""

    @property
    def use(self) -> SeedUse:
        """Whether the trial's seed reaches a generator, and the line to change if there is a fixed one."""
        in_force = [seed for seed in self.fixed if not seed.overridable]
        is_dropped = bool(in_force) and not self.computed
        reaches = (self.offered or self.reads_variable) and not is_dropped
        if not self.fixed:
            return SeedUse(reaches)
        return SeedUse(reaches, fixed_at=_places(in_force or self.fixed))


def _places(seeds: Sequence[FixedSeed]) -> str:
    """Names the first seed's line, and the other lines of its file that have the same number."""
    first = seeds[0]
    lines = {seed.line for seed in seeds if seed.file == first.file and seed.value == first.value}
    other_lines = sorted(lines - {first.line})
    if not other_lines:
        return first.place
    return f"{first.place} (and on line {', '.join(map(str, other_lines))})"


def read_seeds(config: Config, store: Store, code: Code) -> Reading:
    """Reads what some code does with seeds, in the files that the command may come to run."""
    assert isinstance(config.task, ProjectSection)
    task = config.task.command
    command = " ".join(task.run)
    texts = sources_in_use(task.run, store, code)
    fixed: list[FixedSeed] = []
    computed = 0
    for name, text in texts.items():
        for seed in _File(name, text).seeds():
            if seed is None:
                computed += 1
            else:
                fixed.append(seed)
    return Reading(
        offered="{seed}" in command or "seed" in placed_names(task.wandb or {}),
        reads_variable=any(VARIABLE in text for text in (command, *texts.values())),
        fixed=fixed,
        computed=computed,
    )


def changed_seed(champion: Reading, edit: Reading) -> FixedSeed | None:
    """Returns a fixed seed that an edit brings in. Its luck would be the same on every rerun, and pass for a gain."""
    before = {seed.value for seed in champion.fixed}
    after = {seed.value for seed in edit.fixed}
    new = [seed for seed in edit.fixed if seed.value not in before]
    if champion.use.reaches and not edit.use.reaches:
        new = new or [seed for seed in edit.fixed if not seed.overridable]
    replaces_a_fixed_one = bool(before - after)
    begins_to_use_the_seed = edit.use.reaches and not champion.use.reaches
    if not edit.use.reaches or (replaces_a_fixed_one and not begins_to_use_the_seed):
        return next(iter(new), None)
    # Beside a seed that does arrive, a further generator may well have a fixed one.
    return next((seed for seed in new if edit.computed < champion.computed and not seed.overridable), None)


class _File:
    """The seeds of one file. None stands for one that is computed."""

    def __init__(self, name: str, text: str) -> None:
        self._name = name
        self._lines = {number: line for number, line in enumerate(text.split("\n"), 1) if len(line) <= LONGEST_LINE}
        self._has_open_globals = "globals()" in text or "exec(" in text  # the command line may then set any name

        assignments = Counter(match["name"] for match in map(_ASSIGNMENT.match, self._lines.values()) if match)
        self._constants: dict[str, tuple[str, int]] = {}
        """The names that are given a whole number and nothing else, each with that number and its line."""
        for number, line in self._lines.items():
            match = _CONSTANT.match(line)
            if match and assignments[match["name"]] == 1:
                self._constants[match["name"]] = (match["value"].replace("_", ""), number)

    def seeds(self) -> Iterator[FixedSeed | None]:
        for number, line in self._lines.items():
            for call in _CALL.finditer(line):
                yield from self._seeds_of_call(call["value"], number)
            for named in _NAMED.finditer(line):
                before = line[: named.start()]
                is_argument = before.count("(") > before.count(")") or line.rstrip().endswith(",")
                value = _number(named["value"] or named["option"])
                if value:
                    yield self._fixed(value, number, overridable=True)
                elif is_argument:  # some library seeds itself by it
                    yield None

    def _seeds_of_call(self, arguments: str, number: int) -> Iterator[FixedSeed | None]:
        """Yields the seeds among the arguments of a call that seeds a generator."""
        value = _number(arguments)
        if value:
            yield self._fixed(value, number, overridable=False)
        for offset in _OFFSET.findall(arguments):
            yield self._fixed(f"+{offset}", number, overridable=True)
        names = _VARIABLE_NAME.findall(arguments)
        for name in names:
            if name in self._constants:
                value, line = self._constants[name]
                yield self._fixed(value, line, overridable=self._has_open_globals)
        if any(name not in self._constants or self._has_open_globals for name in names):
            yield None

    def _fixed(self, value: str, number: int, overridable: bool) -> FixedSeed:
        text = Mask().code(self._lines[number].strip())[:SHOWN_CHARACTERS]
        return FixedSeed(value=value, file=self._name, line=number, text=text, overridable=overridable)


def _number(text: str) -> str | None:
    """Returns the whole number that a text begins with."""
    match = _LEADING_NUMBER.match(text)
    return match["number"].replace("_", "") if match else None
